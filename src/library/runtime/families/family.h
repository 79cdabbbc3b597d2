// A family turns a config and its tensors into a list of sublayers.
#pragma once

#include <memory>

#include "runtime/layers/residual.h"

namespace plait::runtime {

struct Architecture {
  struct Block {
    Connection input;
    std::unique_ptr<Sublayer> sublayer;
  };

  Streams streams;
  std::vector<Block> blocks;
  Connection last;  // before the head
  int64_t context;
};

struct Family {
  // A name also loses any "model." at its start. The family's embedding must then be
  // embed_tokens.weight, and its head lm_head.weight.
  std::span<const Renaming> renamings;
  double norm_eps;  // where the config has none
  Architecture (*load)(const Loader& loader);
};

inline constexpr int64_t kMostLayers = 4096;

extern const Family kDeepSeekV4, kLlama, kMistral, kMixtral, kQwen2, kQwen3, kQwen3Moe;

inline const Family& family_of(const Settings& settings) {
  if (!settings.has("model_type")) settings.refuse("model_type", "the name of a family");
  const std::array families = {&kDeepSeekV4, &kLlama, &kMistral, &kMixtral,
                               &kQwen2,      &kQwen3, &kQwen3Moe};
  return *families[settings.choice(
      "model_type", {"deepseek_v4", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"})];
}

// Those that `plait.torch.add_streams` gave the model, if any.
Streams added_streams(const Settings& settings);

}  // namespace plait::runtime
