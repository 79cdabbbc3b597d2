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
  return sigmoid(logit) + variant.pre_eps;
}

PLAIT_DEVICE float post_gate(float logit, const core::Variant& variant) {
  return fma(variant.post_gain, sigmoid(logit), variant.post_eps);
}

// What makes a token's sums into its projection.
PLAIT_DEVICE float streams_inverse_rms(const PreJob& job, float sum_of_squares) {
  return inverse_rms(sum_of_squares, job.extent.streams * job.extent.true_width, job.gates.variant);
}

// The tree of sums over a token's parts: those that are equal modulo this are added in order, and
// the classes then in pairs. One thread can do that, and so can four lanes.
inline constexpr int kPartClasses = 4;

// `entry` is 0 for the sum of squares, and then a row of fn.
PLAIT_DEVICE float total_parts(const PartialSums& sums, int64_t token, int entry) {
  constexpr int kBatch = 32;  // loads in flight
  const float* from = sums.at(token / kTileTokens, 0) + entry * kTileTokens + token % kTileTokens;
  float classes[kPartClasses] = {};
  for (int left = sums.parts; left > 0; left -= kBatch) {
    float parts[kBatch];
    PLAIT_UNROLL
    for (int k = 0; k < kBatch; ++k, from += sums.part_stride()) parts[k] = k < left ? *from : 0;
    PLAIT_UNROLL
    for (int k = 0; k < kBatch; ++k) classes[k % kPartClasses] += parts[k];
  }
  return (classes[0] + classes[1]) + (classes[2] + classes[3]);
}

}  // namespace plait::cuda
