#include "runtime/model.h"

#include <cstring>

#include "runtime/engine/harvest.h"

namespace plait::runtime {
namespace {

constexpr int64_t kLeastUsualCacheBytes = int64_t{1} << 30;

// What rank 0 sends to the others ends with one of these.
constexpr std::byte kStepMark{0}, kAnnouncementMark{1};

// The portable kernels have no fused multiply-add, and so round differently.
bool has_common_level() { return std::string_view(cpu::isa()) != "portable"; }

// It covers what would make the ranks' exchanges differ, but not the weights' values.
int64_t identity_of(const plait_model_source& source, plait_dtype dtype, plait_quantize quantize) {
  constexpr uint64_t kPrime = 1'000'003;
  uint64_t sum = (dtype * kPrime + quantize) * 2 + (has_common_level() ? 1 : 0);
  for (const plait_stored_tensor& tensor : std::span(source.tensors, source.tensor_count)) {
    uint64_t own = tensor.values.dtype;
    for (const int64_t size : std::span(tensor.values.shape, tensor.values.rank))
      own = (own + size) * kPrime;
    sum += own;
  }
  return static_cast<int64_t>(sum % 1'000'000'007);
}

Plans::Watcher watcher_for(const plait_listener& listener) {
  if (listener.see_problem == nullptr) return {};
  return [&listener](const tuning::Key& key) {
    plait_problem problem = {};
    problem.struct_size = sizeof problem;
    problem.op = name_of(key.kind.op).data();
    problem.dtype = key.kind.dtype;
    problem.transpose_b = key.kind.layout == tuning::Layout::kNT ? 1 : 0;
    std::ranges::copy(key.sizes, problem.sizes);
    if (std::ranges::min(key.sizes) > 0) listener.see_problem(listener.state, &problem);
  };
}

}  // namespace

class Model::Turn {
 public:
  explicit Turn(Model& model) : model_(model) {
    core::require(model.turn_holder_ != std::this_thread::get_id(),
                  "the model was called from inside one of its own steps");
    model.turn_lock_.lock();
    model.turn_holder_ = std::this_thread::get_id();
  }
  ~Turn() {
    model_.turn_holder_ = std::thread::id();
    model_.turn_lock_.unlock();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

 private:
  Model& model_;
};

Model::Model(const plait_model_source& source, const plait_model_options& options,
             const core::Executor& executor)
    : ranks_(options.group),
      network_(source, options, ranks_, executor),
      limits_(limits_for(options)),
      scheduler_(network_.cache_layout(), limits_),
      identity_(identity_of(source, network_.dtype(), options.quantize)),
      info_{} {
  info_.struct_size = sizeof info_;
  info_.dtype = network_.dtype();
  info_.has_common_bits = has_common_level() && ranks_.keeps_the_bits() ? 1 : 0;
  info_.vocabulary = network_.vocabulary();
  info_.trained_context = network_.context();
  info_.context = scheduler_.longest_sequence(network_.context());
  info_.weight_bytes = network_.weights().bytes();
  info_.token_bytes = network_.weights().token_bytes();
  info_.cache_bytes = limits_.cache_bytes;
  info_.page_tokens = network_.cache_layout().page_tokens;
  info_.step_tokens = limits_.step_tokens;
  const CacheLayout& layout = network_.cache_layout();
  core::require(info_.context > 0, "cache_bytes is ", limits_.cache_bytes,
                ", but this model needs ",
                layout.bytes_of_sequence(1) + layout.bytes_of_step(limits_.step_tokens),
                " for the shortest request, with steps of ", limits_.step_tokens, " tokens");
}

// By default the cache can hold a whole context, or 1 GiB if that is more, within half of the
// memory that the weights leave. It takes memory only as it fills.
Limits Model::limits_for(const plait_model_options& options) const {
  const int64_t step_tokens = core::knob_or(options.step_tokens, network_.usual_step_tokens());
  const CacheLayout& layout = network_.cache_layout();
  const int64_t whole =
      layout.bytes_of_sequence(network_.context()) + layout.bytes_of_step(step_tokens);
  const int64_t usual =
      core::min(std::max(whole, kLeastUsualCacheBytes), network_.spare_bytes() / 2);
  if (options.cache_bytes > network_.spare_bytes()) {
    core::fail(PLAIT_OUT_OF_MEMORY, "cache_bytes is ", options.cache_bytes,
               ", but the weights leave only ", network_.spare_bytes(), " bytes of memory");
  }
  return {core::knob_or(options.cache_bytes, usual), step_tokens, options.forgets_prefixes == 0};
}

void Model::require_first_rank(bool is_expected) const {
  core::require((ranks_.rank() == 0) == is_expected, "this is rank ", ranks_.rank(),
                "; rank 0 submits, steps and announces, and the others follow");
}

void Model::describe(plait_model_info& info) {
  const std::scoped_lock lock(news_lock_);
  info = info_;
  info.waiting += std::ssize(submitted_);
}

int64_t Model::submit(const plait_request& request) {
  require_first_rank(true);
  // These two never change.
  auto sequence = std::make_unique<Sequence>(request, info_.vocabulary, info_.context);
  const std::scoped_lock lock(news_lock_);
  return submitted_.emplace_back(std::move(sequence))->number = ++requests_;
}

void Model::cancel(int64_t number) {
  const std::scoped_lock lock(news_lock_);
  core::require(number > 0 && number <= requests_, "number is ", number,
                ", which no request has had");
  cancelled_.insert(number);
}

void Model::take_news() {
  const std::scoped_lock lock(news_lock_);
  for (; !submitted_.empty(); submitted_.pop_front()) scheduler_.add(std::move(submitted_.front()));
  scheduler_.remove(cancelled_);
  cancelled_.clear();
  info_.running = scheduler_.running();
  info_.waiting = scheduler_.waiting();
}

void Model::step(const plait_listener& listener, const core::Context& context) {
  require_first_rank(true);
  const Turn turn(*this);
  const core::DefaultFloatMode mode;
  take_news();
  const std::vector<Scheduler::Turn> turns = scheduler_.choose_turns();
  const Step step = scheduler_.make_step(turns);
  Harvest harvest(turns, step, network_.vocabulary());
  const auto take_logits = [&](Range rows, const RowList& logits) {
    harvest.choose(rows, logits, context);
    const std::scoped_lock lock(news_lock_);
    harvest.copy_logits(rows, logits, cancelled_);
  };
  // The other ranks could not be told to stop in the middle of a step.
  const auto between_sublayers = [&] {
    ranks_.poll();
    if (ranks_.size() == 1 && listener.interrupted != nullptr &&
        listener.interrupted(listener.state) != 0)
      core::fail(PLAIT_RUNTIME_ERROR, "the step was interrupted");
  };
  run_everywhere(step, {take_logits, between_sublayers, watcher_for(listener)}, context);
  const std::vector<plait_event> events = harvest.commit();
  scheduler_.settle(turns);
  {
    const std::scoped_lock lock(news_lock_);
    info_.used_cache_bytes = scheduler_.used_bytes();
    info_.running = scheduler_.running();
    info_.waiting = scheduler_.waiting();
    info_.steps += turns.empty() ? 0 : 1;
    info_.drafted += harvest.drafted;
    info_.accepted += harvest.accepted;
  }
  if (listener.hear == nullptr) return;
  for (const plait_event& event : events) listener.hear(listener.state, &event);
}

void Model::run_everywhere(const Step& step, const Network::Observer& observer,
                           const core::Context& context) {
  ranks_.together(identity_, false, [&] {
    if (ranks_.size() > 1) {
      const std::vector<int32_t> words = encode(step);
      const auto bytes = std::as_bytes(std::span(words));
      message_.assign(bytes.begin(), bytes.end());
      message_.push_back(kStepMark);
      ranks_.broadcast(message_);
    }
    network_.run(step, observer, context);
  });
}

void Model::announce(std::span<const std::byte> message) {
  require_first_rank(true);
  if (ranks_.size() == 1) return;
  const Turn turn(*this);
  std::vector<std::byte> marked(message.size() + 1, kAnnouncementMark);
  std::ranges::copy(message, marked.begin());
  ranks_.together(identity_, false, [&] { ranks_.broadcast(marked); });
}

std::span<const std::byte> Model::follow(bool is_patient, const core::Context& context) {
  require_first_rank(false);
  const Turn turn(*this);
  const Network::Observer observer = {[](Range /*rows*/, const RowList& /*logits*/) {},
                                      [&] { ranks_.poll(); }};
  message_ = {};
  do {
    ranks_.together(identity_, is_patient, [&] {
      ranks_.broadcast(message_);
      if (message_.back() != kStepMark) return;
      std::vector<int32_t> words(message_.size() / 4);
      std::memcpy(words.data(), message_.data(), 4 * words.size());
      network_.run(decode(words), observer, context);
    });
  } while (message_.back() == kStepMark);
  return std::span(message_).first(message_.size() - 1);
}

}  // namespace plait::runtime
