#include "runtime/network.h"

#include <bit>

#include "core/cores.h"
#include "ops/variant.h"

namespace plait::runtime {
namespace {

constexpr int64_t kMostArrayBytes = 32 << 20;
constexpr int64_t kWorkingBytes = 200'000'000;  // beside the weights and the cache
constexpr const char *kEmbedding = "embed_tokens.weight", *kHead = "lm_head.weight";

}  // namespace

Network::Network(const plait_model_source& source, const plait_model_options& options,
                 const Ranks& ranks, const core::Executor& executor)
    : ranks_(ranks), dtype_(options.dtype), weights_(options.quantize) {
  const Settings settings({source.settings, static_cast<size_t>(source.setting_count)});
  const Family& family = family_of(settings);
  settings.choice("is_causal", {"true"});
  StoredTensors tensors({source.tensors, static_cast<size_t>(source.tensor_count)},
                        family.renamings);
  width_ = settings.size("hidden_size");
  vocabulary_size_ = settings.size("vocab_size", {}, 1, PLAIT_MAX_VOCABULARY);
  if (dtype_ == PLAIT_NO_DTYPE) {
    const bool has_only_head = tensors.has(kHead) && !tensors.has(kEmbedding);
    dtype_ =
        tensors.matrix(has_only_head ? kHead : kEmbedding, vocabulary_size_, width_).codes.dtype;
    if (!core::is_storage_type(dtype_)) dtype_ = PLAIT_BF16;
  }
  const float eps =
      ops::epsilon_of("rms_norm_eps", settings.number("rms_norm_eps", family.norm_eps));
  const Loader loader = {settings, tensors, weights_,         layout_, ranks,
                         dtype_,   width_,  vocabulary_size_, eps};
  architecture_ = family.load(loader);
  vocabulary_ = std::make_unique<Vocabulary>(loader, kEmbedding, kHead);
  tensors.require_all_used();
  require_room();
  const auto report = [&](int64_t done, int64_t total) {
    if (options.progress != nullptr && options.progress(options.state, done, total) != 0)
      core::fail(PLAIT_RUNTIME_ERROR, "the loading was abandoned");
  };
  weights_.load(report, executor);
}

// The kernel hands out more memory than it has, and kills the process that touches too much of it.
void Network::require_room() {
  const int64_t ranks = ranks_.host_ranks();
  const int64_t needed = weights_.bytes() + kWorkingBytes;
  // Other ranks may have loaded their shares already, or may be yet to.
  const int64_t available = core::min(core::available_memory(), core::usable_memory() / ranks);
  spare_bytes_ = available - needed;
  if (spare_bytes_ >= 0) return;
  core::fail(PLAIT_OUT_OF_MEMORY, "the model needs ", needed / 1'000'000, " MB of memory",
             ranks_.size() > 1 ? " on this rank" : "", ", but only ", available / 1'000'000,
             " MB are available, within any cgroup's limit. A 16-bit model can be quantised as it "
             "loads, and any model can be split over more hosts");
}

int64_t Network::usual_step_tokens() const {
  int64_t widest = 4 * width_ * std::max<int64_t>(architecture_.streams.count / 2, 1);
  for (const Architecture::Block& block : architecture_.blocks)
    widest = std::max(widest, block.sublayer->widest_row_bytes(dtype_));
  return static_cast<int64_t>(
      std::bit_floor(std::clamp<uint64_t>(kMostArrayBytes / widest, 32, 512)));
}

void Network::run(const Step& step, const Observer& observer, const core::Context& context) {
  const core::DefaultFloatMode mode;
  cache_.prepare(step);
  if (step.chunks.empty()) return;
  if (const int64_t parts = count_parts(step, observer); parts > 1)
    return run_in_parts(step, parts, observer, context);
  const Plans plans(context, observer.see_key);
  Pass pass(step, dtype_, cache_, ranks_, plans, step_scratch_[0], sublayer_scratch_[0]);
  Residual residual(pass, architecture_.streams, width_, vocabulary_->embed(pass));
  for (const Architecture::Block& block : architecture_.blocks) {
    observer.between_sublayers();
    residual.add(block.sublayer->run(pass, residual.read(block.input)));
    pass.sublayer_scratch.reset();
  }
  find_logits(pass, residual, observer.take_logits);
}

void Network::find_logits(Pass& pass, Residual& residual, const LogitTaker& take) const {
  if (std::ranges::none_of(pass.step.chunks, &Chunk::wanted)) return;
  const RowList x = residual.read(architecture_.last);
  std::vector<int64_t> offsets;
  for (int64_t end = 0; const Chunk& chunk : pass.step.chunks) {
    end += chunk.count;
    for (int64_t token = end - chunk.wanted; token < end; ++token)
      offsets.push_back(x.offset_of(token));
  }
  pass.gather_only_from(offsets[0] / x.stride);
  const int64_t rows = std::ssize(offsets);
  const int64_t slabs = core::divide_up(rows, 2 * kMostArrayBytes / (4 * vocabulary_size_));
  const RowList logits = pass.rows(PLAIT_FP32, vocabulary_size_, core::divide_up(rows, slabs));
  for (int64_t slab = 0; slab < slabs; ++slab) {
    const Range some = core::share_of(rows, slabs, slab);
    vocabulary_->find_logits(pass, {x.data, x.dtype, 0, &offsets[some.begin]}, length(some),
                             logits);
    take(some, logits);
  }
}

}  // namespace plait::runtime
