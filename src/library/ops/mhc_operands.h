// The checks that the dynamic mHC operators share with each other and with their backward passes.
#pragma once

#include "ops/operands.h"

namespace plait::ops {

// The streams x [..., n, D], and what follows from them for the other operands.
struct Streams {
  Streams(Operands& operands, const plait_tensor* x);

  [[nodiscard]] Expected whole(plait_dtype dtype) const { return {view.shape, view, dtype}; }
  [[nodiscard]] Expected per_token(const Shape& sizes, plait_dtype dtype = PLAIT_NO_DTYPE) const {
    return {view.shape.first(view.rank() - 2) + sizes, view, dtype};
  }
  [[nodiscard]] Expected row(plait_dtype dtype = PLAIT_NO_DTYPE) const {
    return per_token({view.shape[-1]}, dtype);
  }
  [[nodiscard]] Expected gates(plait_dtype dtype = PLAIT_NO_DTYPE) const {
    return per_token({view.shape[-2]}, dtype);
  }
  [[nodiscard]] Expected matrix(plait_dtype dtype = PLAIT_NO_DTYPE) const {
    return per_token({view.shape[-2], view.shape[-2]}, dtype);
  }

  View view;
};

enum class Site : uint8_t { kSublayer, kWeightsOnly, kHead };
enum class Pass : uint8_t { kForward, kBackward };

// A pre's parameters, and `saved`. The mean head has no fn, scale or base.
core::PreCall pre_inputs(Operands& operands, const Streams& x, const plait_mhc_params* params,
                         Site site, Pass pass);

core::PostCall post_inputs(Operands& operands, const Streams& x, const plait_tensor* y,
                           const plait_tensor* post, const plait_tensor* comb);

// A pre's comb is there exactly when the variant has one.
bool has_comb(const char* name, const plait_tensor* comb, const core::Variant& variant);

// Square matrices [..., n, n], and a variant that has a Sinkhorn step.
core::SinkhornCall sinkhorn_inputs(Operands& operands, const plait_tensor* logits,
                                   const plait_variant* variant);

}  // namespace plait::ops
