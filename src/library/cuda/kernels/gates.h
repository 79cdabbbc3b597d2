// From the projection's sums to a token's logits and gates.
#pragma once

#include "cuda/device/pack.h"

namespace plait::cuda {

// One row's scale and base.
struct Affine {
  PLAIT_DEVICE Affine(const Gates& gates, int64_t streams, int row)
      : scale(get(gates.scale, 0, core::part_of(row, streams))), base(get(gates.base, 0, row)) {}
  PLAIT_DEVICE float operator()(float projection) const { return fma(projection, scale, base); }

  float scale, base;
};

PLAIT_DEVICE float pre_gate(float logit, const core::Variant& variant) {
  return sigmoid(logit) + variant.eps;
}

PLAIT_DEVICE float post_gate(float logit, const core::Variant& variant) {
  return fma(variant.post_gain, sigmoid(logit), variant.post_eps);
}

// One row of a token's projection, normalised.
struct Projection {
  float value, inverse_rms;
};

// Adds up the parts in order. `squares` and `products` point into the first, and the next is
// `stride` further on.
PLAIT_DEVICE Projection total_parts(const PreJob& job, const float* squares, const float* products,
                                    int stride) {
  constexpr int kBatch = 16;  // loads in flight
  float sum_of_squares = 0;
  float sum = 0;
  for (int first = 0; first < job.sums.parts; first += kBatch) {
    float some_squares[kBatch];
    float some_products[kBatch];
    PLAIT_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const bool exists = first + k < job.sums.parts;
      some_squares[k] = exists ? squares[k * stride] : 0;
      some_products[k] = exists ? products[k * stride] : 0;
    }
    PLAIT_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      sum_of_squares += some_squares[k];
      sum += some_products[k];
    }
    squares += kBatch * stride;
    products += kBatch * stride;
  }
  const float factor = inverse_rms(sum_of_squares, job.extent.streams * job.extent.true_width,
                                   job.gates.variant.rms_eps);
  return {sum * factor, factor};
}

}  // namespace plait::cuda
