// From one row of logits to a token and its log-probability.
#pragma once

#include <span>
#include <vector>

#include "plait/model.h"

namespace plait::runtime {

class Sampler {
 public:
  // The result for one position.
  struct Choice {
    bool is_finite;  // or else the rest means nothing
    plait_token_value token;
  };

  // Checks the settings, and copies them.
  Sampler(const plait_sampling& settings, int64_t vocabulary);

  static int64_t workspace_floats(int64_t vocabulary);

  // Each also fills `alternatives` with the likeliest tokens.
  static Choice score(std::span<const float> logits, int32_t token,
                      std::span<plait_token_value> alternatives, float* workspace);
  // `history` has all the tokens so far, of which the first `prompt_tokens` were given.
  Choice sample(std::span<const float> logits, std::span<const int32_t> history,
                int64_t prompt_tokens, std::span<plait_token_value> alternatives,
                float* workspace) const;

 private:
  std::span<const float> adjust(std::span<const float> logits, std::span<const int32_t> history,
                                int64_t prompt_tokens, float* room) const;
  int32_t draw(std::span<const float> weights, double total, int64_t position,
               uint64_t* room) const;

  plait_sampling settings_;
  std::vector<plait_token_value> biases_;
};

}  // namespace plait::runtime
