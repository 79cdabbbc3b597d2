// DeepSeek-V4's attention. All the heads share one key for each token, which is also its value. A
// token sees a window of recent keys, and in most layers compressed entries too: all of them, or
// those that an indexer picks.
#pragma once

#include <optional>

#include "runtime/layers/indexer.h"

namespace plait::runtime {

struct CompressedAttentionSettings {
  int64_t heads, head_width, window;
  int64_t latent_width;  // the queries go through this narrower width
  // The heads' results are narrowed in groups, each to `group_width`, before the last product.
  int64_t groups, group_width;
  std::shared_ptr<const Rotary> rotary;  // it turns the end of each head
  std::optional<CompressorSettings> compressor{};
  std::optional<IndexerSettings> indexer{};
};

class CompressedAttention final : public Sublayer {
 public:
  CompressedAttention(const Loader& loader, const std::string& name,
                      const CompressedAttentionSettings& settings);

  Output run(Pass& pass, const RowList& x) const override;
  [[nodiscard]] int64_t widest_row_bytes(plait_dtype dtype) const override {
    return settings_.heads * settings_.head_width * core::size_of(dtype);
  }

 private:
  RowList split_inputs(Pass& pass, const RowList& inputs) const;
  RowList find_queries(Pass& pass, const RowList& latents) const;
  RowList attend(Pass& pass, const RowList& queries, std::span<const int32_t* const> picked) const;
  RowList narrow_groups(Pass& pass, const RowList& results) const;

  CompressedAttentionSettings settings_;
  int64_t group_columns_;  // of the heads' results, for each group
  // This rank's columns of the last product's input, and the groups and heads that those need.
  Range columns_, groups_, heads_;
  GatheredLinear inputs_;  // the latent, the key, and what the compressors and the indexer read
  Norm latent_norm_, key_norm_, query_norm_;
  Linear query_;
  const float* sinks_;
  std::vector<Linear> narrowers_;  // for each group
  OutputLinear output_;
  Table recent_;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
};

}  // namespace plait::runtime
