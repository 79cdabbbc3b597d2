// A model's weights and its cache, on one rank. It runs the steps that the engine hands it.
#pragma once

#include <array>
#include <optional>

#include "runtime/families/family.h"
#include "runtime/layers/vocabulary.h"

namespace plait::runtime {

class Network {
 public:
  // What happens during a step. Logits come a few rows at a time, in the order of the wanted
  // tokens.
  using LogitTaker = std::function<void(Range rows, const RowList& logits)>;
  struct Observer {
    LogitTaker take_logits;
    std::function<void()> between_sublayers;
    Plans::Watcher see_key{};
  };

  Network(const plait_model_source& source, const plait_model_options& options, const Ranks& ranks,
          const core::Executor& executor);

  void run(const Step& step, const Observer& observer, const core::Context& context);

  [[nodiscard]] plait_dtype dtype() const { return dtype_; }
  [[nodiscard]] int64_t vocabulary() const { return vocabulary_size_; }
  [[nodiscard]] int64_t context() const {
    return core::min(architecture_.context, PLAIT_MAX_POSITIONS);
  }
  [[nodiscard]] const CacheLayout& cache_layout() const { return layout_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  // As many as keep the activations within about 150 MB.
  [[nodiscard]] int64_t usual_step_tokens() const;
  // What was left for this rank's cache when it loaded.
  [[nodiscard]] int64_t spare_bytes() const { return spare_bytes_; }

 private:
  void require_room();
  void find_logits(Pass& pass, Residual& residual, const LogitTaker& take) const;

  // These are in parts.cpp.
  class Part;
  static constexpr int64_t kMostParts = 4;
  [[nodiscard]] int64_t count_parts(const Step& step, const Observer& observer) const;
  void run_in_parts(const Step& step, int64_t count, const Observer& observer,
                    const core::Context& context);

  const Ranks& ranks_;
  plait_dtype dtype_;
  int64_t width_, vocabulary_size_;
  int64_t spare_bytes_ = 0;
  Weights weights_;
  CacheLayout layout_;
  Architecture architecture_;
  std::unique_ptr<Vocabulary> vocabulary_;
  Cache cache_{layout_};
  std::array<Scratch, kMostParts> step_scratch_, sublayer_scratch_;
};

}  // namespace plait::runtime
