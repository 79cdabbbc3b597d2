// Grouped-query attention with rotary positions, as in Llama.
#pragma once

#include <memory>

#include "runtime/layers/linear.h"
#include "runtime/layers/rotary.h"

namespace plait::runtime {

struct AttentionSettings {
  int64_t heads, kv_heads, head_width;
  std::shared_ptr<const Rotary> rotary;
  int64_t window = PLAIT_MAX_POSITIONS;  // the keys that a query sees, with its own
  bool has_input_biases = false, has_output_bias = false;
  bool normalises_heads = false;  // of the queries and the keys
};

class Attention final : public Sublayer {
 public:
  Attention(const Loader& loader, const std::string& name, const AttentionSettings& settings);

  Output run(Pass& pass, const RowList& x) const override;
  [[nodiscard]] int64_t widest_row_bytes(plait_dtype /*dtype*/) const override {
    return 4 * (settings_.heads + 2 * settings_.kv_heads) * settings_.head_width;
  }

 private:
  RowList project(Pass& pass, const RowList& x) const;
  RowList attend(Pass& pass, const RowList& queries) const;

  AttentionSettings settings_;
  // This rank's columns of the heads' results, and the heads that those need. Where a head is cut
  // between two ranks, both compute it.
  Range columns_, heads_, kv_heads_;
  Linear query_, key_, value_;
  Norm query_norm_, key_norm_;
  OutputLinear output_;
  Table cached_;  // a line for each head's keys, and then for each one's values
};

}  // namespace plait::runtime
