// Between hosts, a long step runs as a few parts of its tokens, one close behind another. While one
// part's activations cross the link, the others compute.
#include "runtime/lanes.h"
#include "runtime/network.h"

namespace plait::runtime {
namespace {

// Each part reads the weights again. With so many rows for each weight, that costs a few percent.
constexpr int64_t kLeastRowsInPart = 64;
// Each part makes exchanges of its own. With fewer values, those cost more than they hide.
constexpr int64_t kLeastValuesInPart = 1 << 18;

constexpr plait_executor kOneThread = {sizeof(plait_executor), nullptr, nullptr, 1};

// The partial sums of an output that has been computed already.
Output stored_output(const Output& output, const RowList& sums, int64_t tokens) {
  return {.multiply =
              [sums, tokens](Range columns, const cpu::Epilogue& to) {
                for (int64_t token = 0; token < tokens; ++token)
                  copy_row({sums, token, columns.begin}, {to.out, token}, length(columns));
              },
          .bias = output.bias,
          .is_only_copied = true};
}

}  // namespace

class Network::Part {
 public:
  Part(Network& network, Lanes& lanes, size_t lane, Step step, const core::Context& context)
      : network_(network),
        lanes_(lanes),
        lane_(lane),
        step_(std::move(step)),
        context_(context),
        ranks_(network.ranks_.with_gathers_run_by([this](const auto& work) { on_link(work); })),
        pass_(step_, network.dtype_, network.cache_, ranks_, plans_, network.step_scratch_[lane],
              network.sublayer_scratch_[lane]) {}

  // A part reads what the one before it writes to the cache, so it never overtakes that `leader`.
  void run_layers(const Part* leader, const Observer& observer) {
    const Architecture& model = network_.architecture_;
    const int64_t width = network_.width_, tokens = pass_.count();
    is_in_lane_ = true;
    on_link([&] {
      residual_ = std::make_unique<Residual>(pass_, model.streams, width,
                                             network_.vocabulary_->embed(pass_));
      read_next_input();
    });
    for (const Architecture::Block& block : model.blocks) {
      while (leader != nullptr && leader->finished_ <= finished_) lanes_.pause(lane_);
      const Output output = block.sublayer->run(pass_, input_);
      const RowList sums = pass_.rows(PLAIT_FP32, width);
      output.multiply({0, width}, {sums});
      ++finished_;
      on_link([&] {
        observer.between_sublayers();
        residual_->add(stored_output(output, sums, tokens));
        read_next_input();
      });
      pass_.sublayer_scratch.reset();
    }
    is_in_lane_ = false;
  }

  // Returns how many rows of logits there have been, with the `earlier` ones.
  int64_t find_logits(int64_t earlier, const Observer& observer) {
    int64_t end = earlier;
    network_.find_logits(pass_, *residual_, [&](Range rows, const RowList& logits) {
      end = earlier + rows.end;
      observer.take_logits({earlier + rows.begin, end}, logits);
    });
    return end;
  }

 private:
  // Meanwhile another part has the threads, so the work on the link takes none.
  void on_link(const Lanes::Work& work) {
    if (!is_in_lane_) return work();
    const core::Executor executor = std::exchange(context_.executor, core::Executor(kOneThread));
    is_in_lane_ = false;
    lanes_.pause(lane_, &work);
    is_in_lane_ = true;
    context_.executor = executor;
  }

  void read_next_input() {
    const std::vector<Architecture::Block>& blocks = network_.architecture_.blocks;
    if (finished_ == blocks.size()) return;
    input_ = residual_->read(blocks[finished_].input);
    pass_.multiply({});  // which gathers it
  }

  Network& network_;
  Lanes& lanes_;
  size_t lane_;
  Step step_;
  core::Context context_;
  Ranks ranks_;
  Plans::Watcher no_watcher_;
  Plans plans_{context_, no_watcher_};
  Pass pass_;
  std::unique_ptr<Residual> residual_;
  RowList input_;
  size_t finished_ = 0;  // sublayers
  bool is_in_lane_ = false;
};

int64_t Network::count_parts(const Step& step, const Observer& observer) const {
  const int64_t tokens = std::ssize(step.tokens);
  const int64_t most = core::min(tokens * width_ / kLeastValuesInPart, kMostParts);
  if (!ranks_.spans_hosts() || most < 2) return 1;
  const int64_t rows = tokens * weights_.token_bytes() / weights_.bytes();  // fewer, with experts
  const int64_t parts = std::clamp<int64_t>(rows / kLeastRowsInPart, 1, most);
  return ranks_.choice_of_first(observer.see_key ? 1 : parts);
}

void Network::run_in_parts(const Step& step, int64_t count, const Observer& observer,
                           const core::Context& context) {
  Lanes lanes(count);
  std::deque<Part> parts;
  for (int64_t lane = 0; lane < count; ++lane) {
    const Range tokens = core::share_of(std::ssize(step.tokens), count, lane);
    parts.emplace_back(*this, lanes, lane, part_of(step, tokens), context);
  }
  lanes.run([&](size_t lane) {
    parts[lane].run_layers(lane > 0 ? &parts[lane - 1] : nullptr, observer);
  });
  for (int64_t rows = 0; Part& part : parts) rows = part.find_logits(rows, observer);
}

}  // namespace plait::runtime
