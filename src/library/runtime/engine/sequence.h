// A request, from when it is submitted until it ends.
#pragma once

#include "runtime/engine/drafter.h"
#include "runtime/engine/prefix_cache.h"
#include "runtime/engine/sampler.h"

namespace plait::runtime {

struct Sequence {
  // Checks the request, and copies it.
  Sequence(const plait_request& request, int64_t vocabulary, int64_t context);

  // The tokens that are not in the cache yet. While it generates, there is one.
  [[nodiscard]] int64_t tokens_left() const { return std::ssize(tokens) - place.position; }

  int64_t number = 0;
  std::vector<int32_t> tokens;
  int64_t prompt_tokens;
  int64_t most_tokens;               // with the prompt
  std::vector<int32_t> stop_tokens;  // sorted
  Sampler sampler;
  bool scores_prompt, speculates;
  int64_t alternatives;
  float* logits;

  int64_t first_wanted;  // the first position whose logits are still needed
  PrefixCache::Place place;
  int64_t cached_tokens = 0;
  Drafter drafter;
  bool has_ended = false;
};

}  // namespace plait::runtime
