// DeepSeek-V4's compressor, which pools each group of `rate` tokens into one entry.
//
// A token brings a value and a gate for each column. An entry's column is the mean of the group's
// values, weighted by the softmax of their gates. Where groups overlap, a token brings two of each:
// the second for its own group's entry, and the first for the next one's.
#pragma once

#include <memory>

#include "runtime/layers/linear.h"
#include "runtime/layers/rotary.h"

namespace plait::runtime {

struct CompressorSettings {
  int64_t rate, width;
  bool overlaps;
  std::shared_ptr<const Rotary> rotary;
};

class Compressor {
 public:
  // It adds its two products to `inputs`.
  Compressor(const Loader& loader, const std::string& name, const CompressorSettings& settings,
             GatheredLinear& inputs);

  // Caches the tokens' values and gates, and the entries of the groups that they complete.
  void run(Pass& pass, const RowList& inputs) const;

  [[nodiscard]] const Table& entries() const { return entries_; }
  // A token sees the entries of the groups that end with it or before it.
  [[nodiscard]] int64_t entries_seen_by(const Token& token) const {
    return (token.position + 1) / settings_.rate;
  }
  // For each token, the addresses of all the entries of its sequence.
  [[nodiscard]] std::vector<const std::byte* const*> list_entries(Pass& pass) const;

 private:
  void pool(const Pass& pass, const Token& last, float* workspace) const;

  CompressorSettings settings_;
  int64_t columns_;           // of a token's values, and of its gates
  int64_t first_column_;      // among the inputs
  const float* gate_biases_;  // [rate, columns], by a token's place in its group
  Norm norm_;
  Table waiting_, entries_;
};

}  // namespace plait::runtime
