// Mix and post on their own, and so the static operators: each thread takes 16 bytes of every
// stream.
#pragma once

#include "cuda/kernels/blend.h"

namespace plait::cuda {

// Calls body(token, column) for this thread's packs.
template <int kCount, class Body>
PLAIT_DEVICE void for_each_pack(const Extent& extent, const Body& body) {
  const int64_t packs = extent.width / kCount;
  for_each_item(extent.tokens * packs, [&](int64_t item) {
    const int64_t token = item / packs;
    body(token, (item - token * packs) * kCount);
  });
}

template <class T, int kFixed>
__global__ void __launch_bounds__(kThreads, 4) mix_kernel(const __grid_constant__ MixJob job) {
  constexpr int kCount = kColumnsOf<T>;
  const auto n = stream_count<kFixed>(job.extent.streams);
  const float share = 1 / static_cast<float>(n);
  for_each_pack<kCount>(job.extent, [&](int64_t token, int64_t column) {
    const auto x = [&](int64_t i) { return load<kCount>(job.x.at<T>(token, i, column)); };
    if constexpr (kFixed > 0) {
      Pack<T, kCount> streams[kFixed];
      float pre[kFixed];
      PLAIT_UNROLL
      for (int i = 0; i < kFixed; ++i) {
        streams[i] = x(i);
        pre[i] = share;
      }
      if (job.pre) get_all(job.pre, token, n, stream_count<1>(0), pre);
      write(
          job.u, token, 0, column,
          mix_streams(n, [&](int64_t i) { return pre[i]; }, [&](int64_t i) { return streams[i]; }));
    } else {
      const auto pre = [&](int64_t i) { return job.pre ? get(job.pre, token, i) : share; };
      write(job.u, token, 0, column, mix_streams(n, pre, x));
    }
  });
}

// `out` may be x.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    post_four_kernel(const __grid_constant__ PostJob job) {
  constexpr int kCount = kColumnsOf<T>;
  const auto n = stream_count<kGroupStreams>(0);
  for_each_pack<kCount>(job.extent, [&](int64_t token, int64_t column) {
    AnyPack<kCount> y = {};
    Pack<T, kCount> streams[kGroupStreams] = {};
    PostWeights weights = {};
    if (job.y) y = load_any<kCount>(job.y, token, 0, column);
    PLAIT_UNROLL
    for (int i = 0; i < kGroupStreams; ++i) {
      if (job.x) streams[i] = load<kCount>(job.x.at<T>(token, i, column));
    }
    if (job.y) get_all(job.post, token, n, stream_count<1>(0), weights.post);
    if (job.comb) get_all(job.comb, token, n, n, weights.comb);
    blend_four(job, weights, job.y ? widen(y, job.y.dtype) : empty_sum<kCount>(), streams);
    PLAIT_UNROLL
    for (int j = 0; j < kGroupStreams; ++j) store(job.out.at<T>(token, j, column), streams[j]);
  });
}

// Any number of streams, read again from the cache for each result. With a comb, `out` may not be
// x.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) post_kernel(const __grid_constant__ PostJob job) {
  constexpr int kCount = kColumnsOf<T>;
  for_each_pack<kCount>(job.extent, [&](int64_t token, int64_t column) {
    const auto post = [&](int64_t j) { return job.y ? get(job.post, token, j) : 0; };
    const auto comb = [&](int64_t i, int64_t j) { return get(job.comb, token, i, j); };
    const auto x = [&](int64_t i) { return widen(load<kCount>(job.x.at<T>(token, i, column))); };
    const Floats<kCount> y = job.y ? read<kCount>(job.y, token, 0, column) : empty_sum<kCount>();
    for (int64_t j = 0; j < job.extent.streams; ++j) {
      Floats<kCount> sum[1];
      blend(job, job.extent.streams, j, post, comb, y, x, sum);
      store(job.out.at<T>(token, j, column), narrow<T>(sum[0]));
    }
  });
}

}  // namespace plait::cuda
