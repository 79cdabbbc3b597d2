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

// kStreams streams of a post, from `first` on. post(j) and comb(i, j) give weights, and x(i) gives
// stream i. A job with no y has 0 for post, and `empty_sum` for y.
template <int kStreams, int kCount>
PLAIT_DEVICE void blend(const PostJob& job, auto n, int64_t first, const auto& post,
                        const auto& comb, const Floats<kCount>& y, const auto& x,
                        Floats<kCount> (&sums)[kStreams]) {
  const auto for_each_sum = [&](const auto& body) {
    PLAIT_UNROLL
    for (int k = 0; k < kStreams; ++k) body(sums[k], first + k);
  };
  for_each_sum([&](auto& sum, int64_t j) { sum = post(j) * y; });
  if (job.comb) {
    for (int64_t i = 0; i < n; ++i) {
      const Floats<kCount> source = x(i);
      for_each_sum([&](auto& sum, int64_t j) { accumulate(sum, comb(i, j), source); });
    }
  } else if (job.x) {
    for_each_sum([&](auto& sum, int64_t j) { accumulate(sum, 1, x(j)); });
  }
}

// A post of four streams that are held in registers, in place.
template <class T, int kCount>
PLAIT_DEVICE void blend_four(const PostJob& job, const PostWeights& weights,
                             const Floats<kCount>& y, Pack<T, kCount> (&streams)[kGroupStreams]) {
  Floats<kCount> sums[kGroupStreams];
  blend(
      job, stream_count<kGroupStreams>(0), 0, [&](int64_t to) { return weights.post[to]; },
      [&](int64_t from, int64_t to) { return weights.comb[from * kGroupStreams + to]; }, y,
      [&](int64_t i) { return widen(streams[i]); }, sums);
  PLAIT_UNROLL
  for (int j = 0; j < kGroupStreams; ++j) streams[j] = narrow<T>(sums[j]);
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
