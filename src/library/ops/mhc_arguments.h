// The checks that the dynamic mHC operators share.
#pragma once

#include "core/calls.h"
#include "ops/arguments.h"

namespace plait::ops {

// The streams [..., n, D], and the shapes that follow from them.
struct Streams {
  Streams(const char* name, const plait_tensor* tensor);

  [[nodiscard]] core::Shape tokens() const { return view.shape.first(view.rank() - 2); }
  [[nodiscard]] core::Shape row() const { return tokens() + core::Shape{view.shape[-1]}; }
  [[nodiscard]] core::Shape gates() const { return view.shape.first(view.rank() - 1); }
  [[nodiscard]] core::Shape matrix() const { return gates() + core::Shape{view.shape[-2]}; }

  [[nodiscard]] core::View input(const char* name, const plait_tensor* tensor,
                                 const core::Shape& shape) const {
    return view_of(name, tensor, shape, view);
  }
  // An output of the streams' own type.
  [[nodiscard]] core::View output(const char* name, const plait_tensor* tensor,
                                  const core::Shape& shape) const {
    return output_of(name, tensor, shape, view.dtype, view);
  }
  [[nodiscard]] core::View fp32_output(const char* name, const plait_tensor* tensor,
                                       const core::Shape& shape) const {
    return output_of(name, tensor, shape, PLAIT_FP32, view);
  }

  core::View view;
};

enum class Site : uint8_t { kSublayer, kWeightsOnly, kHead };

// A pre's inputs. The mean head has no fn, scale or base.
core::PreCall pre_inputs(const Streams& x, const plait_mhc_params* params, Site site);

// A post's inputs.
core::PostCall post_inputs(const Streams& x, const plait_tensor* y, const plait_tensor* post,
                           const plait_tensor* comb);

// A pre's comb is there exactly when the variant has one.
bool has_comb(const char* name, const plait_tensor* comb, const core::Variant& variant);

// Square matrices [..., n, n], and a variant that has a Sinkhorn step.
core::SinkhornCall sinkhorn_inputs(const plait_tensor* logits, const plait_variant* variant);

}  // namespace plait::ops
