#include "ops/variant.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "ops/operands.h"

namespace plait::ops {
namespace {

struct Named {
  std::string_view name;
  plait_variant variant;
};

constexpr size_t kSize = sizeof(plait_variant);

// clang-format off
constexpr std::array<Named, 8> kNamed = {{
    //                      comb                            head              iterations eps   rms_eps post: gain, eps  pre omits eps, rms_eps outside, comb limit
    {"deepseek_v4", {kSize, PLAIT_COMB_SINKHORN,            PLAIT_HEAD_GATED, 20,        1e-6, 1e-6,   2, 0,            0, 0, 0}},
    {"glm5",        {kSize, PLAIT_COMB_SINKHORN,            PLAIT_HEAD_MEAN,  20,        1e-6, 1e-5,   2, 0,            0, 0, 0}},
    {"hy4",         {kSize, PLAIT_COMB_IDENTITY,            PLAIT_HEAD_GATED, 20,        1e-6, 1e-5,   2, 1e-6,         0, 0, 0}},
    {"paper",       {kSize, PLAIT_COMB_SINKHORN_TRANSPOSED, PLAIT_HEAD_GATED, 20,        0,    1e-6,   2, 0,            0, 0, 0}},
    {"megatron",    {kSize, PLAIT_COMB_SINKHORN,            PLAIT_HEAD_MEAN,  20,        1e-6, 1e-6,   2, 0,            0, 1, 0}},
    {"liger",       {kSize, PLAIT_COMB_SINKHORN_BY_TARGET,  PLAIT_HEAD_MEAN,  20,        1e-6, 1e-6,   2, 0,            1, 0, 0}},
    {"xing4",       {kSize, PLAIT_COMB_SINKHORN_BY_TARGET,  PLAIT_HEAD_MEAN,  20,        1e-6, 1e-6,   2, 0,            1, 0, 30}},
    {"openpangu2",  {kSize, PLAIT_COMB_SINKHORN,            PLAIT_HEAD_GATED, 20,        0,    1e-6,   2, 0,            0, 0, 0}},
}};
// clang-format on

}  // namespace

float epsilon_of(const char* name, double value) {
  require(value == 0 || (value >= 1e-30 && value <= 1e30), name, " is ", value,
          "; expected 0, or 1e-30 to 1e30");
  return static_cast<float>(value);
}

core::Variant variant_of(const plait_variant* variant) {
  if (variant == nullptr) variant = &kNamed.front().variant;
  require_struct("variant", variant);
  require(variant->comb >= PLAIT_COMB_SINKHORN && variant->comb <= PLAIT_COMB_SINKHORN_BY_TARGET,
          "variant.comb is ", variant->comb, "; expected a plait_comb");
  require(variant->head == PLAIT_HEAD_GATED || variant->head == PLAIT_HEAD_MEAN, "variant.head is ",
          variant->head, "; expected a plait_head");
  require(variant->iterations >= 1 && variant->iterations <= PLAIT_MAX_ITERATIONS,
          "variant.iterations is ", variant->iterations, "; expected 1 to ", PLAIT_MAX_ITERATIONS);
  require(std::abs(variant->post_gain) <= 1e30, "variant.post_gain is ", variant->post_gain,
          "; expected -1e30 to 1e30");
  return {.comb = variant->comb,
          .head = variant->head,
          .iterations = variant->iterations,
          .eps = epsilon_of("variant.eps", variant->eps),
          .rms_eps = epsilon_of("variant.rms_eps", variant->rms_eps),
          .post_gain = static_cast<float>(variant->post_gain),
          .post_eps = epsilon_of("variant.post_eps", variant->post_eps),
          .pre_eps = variant->pre_omits_eps != 0 ? 0 : static_cast<float>(variant->eps),
          .is_rms_eps_outside = variant->rms_eps_is_outside != 0,
          .comb_limit = variant->comb_limit == 0
                            ? INFINITY
                            : epsilon_of("variant.comb_limit", variant->comb_limit)};
}

}  // namespace plait::ops

using namespace plait::ops;

plait_status plait_variant_named(const char* name, plait_variant* variant) {
  return guard("variant_named", [&] {
    require(name != nullptr, "name is missing");
    require_struct("variant", variant);
    const auto* const found = std::ranges::find(kNamed, name, &Named::name);
    require(found != kNamed.end(), "variant is '", name,
            "'; expected deepseek_v4, glm5, hy4, paper, megatron, liger, xing4 or openpangu2");
    *variant = found->variant;
  });
}
