// The factor of an RMS norm, for every back end.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/calls.h"

namespace PLAIT_LANES {

// Squares that have overflowed give NaN, as a factor of 0 would pass for a result. A token of zeros
// stays zeros, even with no eps.
PLAIT_LANES_INLINE float inverse_rms(float sum_of_squares, int64_t count, float eps) {
  const float mean = sum_of_squares / static_cast<float>(count) + eps;
  if (mean > FLT_MAX) return NAN;
  return mean < FLT_MIN ? 0 : 1 / sqrtf(mean);
}

// The same for the streams, whose eps a variant may add to the root.
PLAIT_LANES_INLINE float inverse_rms(float sum_of_squares, int64_t count,
                                     const core::Variant& variant) {
  if (!variant.is_rms_eps_outside) return inverse_rms(sum_of_squares, count, variant.rms_eps);
  const float divisor = sqrtf(sum_of_squares / static_cast<float>(count)) + variant.rms_eps;
  if (divisor > FLT_MAX) return NAN;
  return divisor < FLT_MIN ? 0 : 1 / divisor;
}

// One over the square root itself, which that factor's derivative needs.
PLAIT_LANES_INLINE float inverse_root(float inverse, const core::Variant& variant) {
  if (!variant.is_rms_eps_outside) return inverse;
  const float root = 1 / inverse - variant.rms_eps;
  return root < FLT_MIN ? 0 : 1 / root;
}

}  // namespace PLAIT_LANES
