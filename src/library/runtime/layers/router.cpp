#include "runtime/layers/router.h"

#include <cmath>

namespace plait::runtime {

Router::Router(const Loader& loader, const std::string& name, const RouterSettings& settings)
    : settings_(settings),
      logits_(loader, loader.tensors.matrix(name + ".weight", settings.experts, loader.width),
              {0, settings.experts}, Precision::kAsStored) {
  if (settings.has_bias) bias_ = loader.floats(name + ".bias", {settings.experts});
  if (settings.is_hashed) {
    table_ = loader.weights.indices(
        loader.tensors.array(name + ".tid2eid", {loader.vocabulary, settings.chosen}),
        settings.experts);
  }
}

const Route* Router::run(Pass& pass, const RowList& x) const {
  const int64_t experts = settings_.experts, chosen = settings_.chosen;
  const RowList logits = pass.rows(PLAIT_FP32, experts);
  pass.multiply({logits_.job(x, pass.count(), logits)});
  auto* const all = pass.array<Route>(pass.count() * chosen);
  pass.for_each(pass.count(), 4 * experts, experts + 32, [&](int64_t token, float* workspace) {
    float* const scores = logits.at<float>(token);
    const std::span routes(all + token * chosen, chosen);
    score(scores, workspace);
    if (table_ == nullptr) {
      choose(scores, routes.data());
    } else {
      for (const int32_t* next = table_ + pass.tokens[token].id * chosen; Route& route : routes)
        route.expert = *next++;
    }
    float total = 0;
    for (Route& route : routes) total += route.weight = scores[route.expert];
    const float divisor = settings_.normalises ? total + 1e-20F : 1;
    for (Route& route : routes) route.weight = route.weight / divisor * settings_.gain;
  });
  return all;
}

void Router::score(float* logits, float* workspace) const {
  const int64_t count = settings_.experts;
  if (settings_.scoring == Scoring::kSoftmax) {
    const auto total =
        static_cast<float>(cpu::kernels().exponentiate(logits, count, 1, workspace).total);
    for (int64_t k = 0; k < count; ++k) logits[k] = workspace[k] / total;
  } else if (settings_.scoring == Scoring::kSigmoid) {
    activate(logits, count, PLAIT_SIGMOID);
  } else {
    activate(logits, count, PLAIT_SOFTPLUS);
    for (int64_t k = 0; k < count; ++k) logits[k] = std::sqrt(logits[k]);
  }
}

// The best first. Of equals, the lower number wins. A route's weight holds its rating meanwhile.
void Router::choose(const float* scores, Route* routes) const {
  const int64_t chosen = settings_.chosen;
  for (int32_t expert = 0; expert < settings_.experts; ++expert) {
    const float rating = bias_ == nullptr ? scores[expert] : scores[expert] + bias_[expert];
    int64_t place = core::min(expert, chosen);
    for (; place > 0 && rating > routes[place - 1].weight; --place) {
      if (place < chosen) routes[place] = routes[place - 1];
    }
    if (place < chosen) routes[place] = {expert, rating};
  }
}

}  // namespace plait::runtime
