// The arithmetic of a post and of a mix, which the plain and the fused kernels share, bit for bit.
#pragma once

#include "cuda/device/pack.h"
#include "cuda/device/threads.h"

namespace plait::cuda {

// One token's weights for a post of four streams.
struct alignas(16) PostWeights {
  float post[kGroupStreams];
  float comb[kGroupStreams * kGroupStreams];
};

// Stream j of a post. `weights` gives post(j) and comb(i, j), and x(i) gives stream i.
template <int kCount>
PLAIT_DEVICE Floats<kCount> blend(const PostJob& job, auto n, int64_t j, const auto& post,
                                  const auto& comb, const Floats<kCount>& y, const auto& x) {
  Floats<kCount> sum = empty_sum<kCount>();
  if (job.y) accumulate(sum, post(j), y);
  if (job.comb) {
    for (int64_t i = 0; i < n; ++i) accumulate(sum, comb(i, j), x(i));
  } else if (job.x) {
    accumulate(sum, 1, x(j));
  }
  return sum;
}

// A post of four streams that are held in registers, in place.
template <class T, int kCount>
PLAIT_DEVICE void blend_four(const PostJob& job, const PostWeights& weights,
                             const Floats<kCount>& y, Pack<T, kCount> (&streams)[kGroupStreams]) {
  Floats<kCount> x[kGroupStreams];
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) x[i] = widen(streams[i]);
  PLAIT_UNROLL
  for (int j = 0; j < kGroupStreams; ++j) {
    streams[j] = narrow<T>(blend(
        job, stream_count<kGroupStreams>(0), j, [&](int64_t to) { return weights.post[to]; },
        [&](int64_t from, int64_t to) { return weights.comb[from * kGroupStreams + to]; }, y,
        [&](int64_t i) { return x[i]; }));
  }
}

// pre(i) gives a weight, and x(i) a stream's pack.
PLAIT_DEVICE auto mix_streams(auto n, const auto& pre, const auto& x) {
  auto first = widen(x(0));
  auto sum = empty_sum<sizeof first / sizeof(float)>();
  accumulate(sum, pre(0), first);
  for (int64_t i = 1; i < n; ++i) accumulate(sum, pre(i), widen(x(i)));
  return sum;
}

}  // namespace plait::cuda
