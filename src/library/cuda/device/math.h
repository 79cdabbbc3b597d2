// The few functions beyond arithmetic that the kernels need, and the layer that src/lanes asks for.
#pragma once

#include <type_traits>

#include "cuda/device/ptx.h"

#define PLAIT_LANES plait::cuda
#define PLAIT_LANES_INLINE PLAIT_DEVICE

namespace plait::cuda {

using Vec = float;

PLAIT_DEVICE float splat(float value) { return value; }
// The compiler is forbidden to fuse a multiply and an add by itself.
PLAIT_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
PLAIT_DEVICE float maximum(float a, float b) { return a > b ? a : b; }
// A true division has a branch, which keeps Sinkhorn's four lines from overlapping.
PLAIT_DEVICE float reciprocal(float value) { return approximate_reciprocal(value); }
PLAIT_DEVICE float exp_of_negative(float value) { return expf(value); }

PLAIT_DEVICE float sigmoid(float value) {
  const float tail = expf(-fabsf(value));
  return (value < 0 ? tail : 1) * reciprocal(1 + tail);
}

// A kernel's stream count: kFixed where that is not 0, and then known to the compiler.
template <int kFixed>
PLAIT_DEVICE auto stream_count(int64_t streams) {
  if constexpr (kFixed > 0) {
    return std::integral_constant<int64_t, kFixed>{};
  } else {
    return streams;
  }
}

template <int kFixed>
inline constexpr int kMostStreams = kFixed > 0 ? kFixed : PLAIT_MAX_STREAMS;

}  // namespace plait::cuda

#include "lanes/rms.h"
