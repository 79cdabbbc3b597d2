// The factor of an RMS norm, for every back end.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

namespace PLAIT_LANES {

// Squares that have overflowed give NaN, as a factor of 0 would pass for a result. A token of zeros
// stays zeros, even with no eps.
PLAIT_LANES_INLINE float inverse_rms(float sum_of_squares, int64_t count, float eps) {
  const float mean = sum_of_squares / static_cast<float>(count) + eps;
  if (mean > FLT_MAX) return NAN;
  return mean < FLT_MIN ? 0 : 1 / sqrtf(mean);
}

}  // namespace PLAIT_LANES
