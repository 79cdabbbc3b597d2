// Chooses each token's experts, and their weights. It works in fp32.
#pragma once

#include "runtime/layers/linear.h"

namespace plait::runtime {

enum class Scoring : uint8_t { kSoftmax, kSigmoid, kRootOfSoftplus };

struct RouterSettings {
  int64_t experts, chosen;
  Scoring scoring = Scoring::kSoftmax;
  bool normalises = true;  // the chosen experts' weights, so that they add up to `gain`
  float gain = 1;
  bool has_bias = false;   // which counts in the choice, but not in the weights
  bool is_hashed = false;  // a table gives each token id its experts
};

struct Route {
  int32_t expert;
  float weight;
};

class Router {
 public:
  Router(const Loader& loader, const std::string& name, const RouterSettings& settings);

  // Returns [tokens, chosen].
  const Route* run(Pass& pass, const RowList& x) const;

 private:
  void score(float* logits, float* workspace) const;
  void choose(const float* scores, Route* routes) const;

  RouterSettings settings_;
  Linear logits_;  // whole on every rank: it is too small to be worth an exchange
  const float* bias_ = nullptr;
  const int32_t* table_ = nullptr;
};

}  // namespace plait::runtime
