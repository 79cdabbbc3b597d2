// DeepSeek-V4's indexer, which picks the compressed entries that a token attends to. It has a
// compressor of its own, whose narrower entries are the keys that it scores.
#pragma once

#include "runtime/layers/compressor.h"

namespace plait::runtime {

struct IndexerSettings {
  int64_t heads, picks;
  int64_t latent_width;  // of what its queries are made from
  CompressorSettings keys;
};

class Indexer {
 public:
  // It adds the products that read the layer's input to `inputs`.
  Indexer(const Loader& loader, const std::string& name, const IndexerSettings& settings,
          GatheredLinear& inputs);

  // Returns the numbers of each token's entries, in order. Null means all that it sees.
  std::vector<const int32_t*> run(Pass& pass, const RowList& inputs, const RowList& latents) const;

  [[nodiscard]] int64_t picks() const { return settings_.picks; }

 private:
  RowList find_queries(Pass& pass, std::span<const int64_t> tokens, const RowList& latents) const;
  uint64_t* find_candidates(Pass& pass, std::span<const int64_t> tokens, const RowList& queries,
                            const RowList& inputs) const;

  IndexerSettings settings_;
  Compressor keys_;
  int64_t weights_column_;  // where the heads' weights are among the inputs
  GatheredLinear queries_;
};

}  // namespace plait::runtime
