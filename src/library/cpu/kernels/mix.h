// Collapses the streams into one row, and normalises it: mhc_mix and static pre.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/streams.h"

namespace plait::cpu::PLAIT_ISA {

template <class X, class T>
void mix_row(const X* x, int64_t stream_stride, auto streams, const float* pre, T* u, Range columns,
             bool bypass_cache) {
  map_columns<X>(columns, u, bypass_cache, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    Pair sum = splat(pre[0]) * access.read(x + column);
    for (int64_t i = 1; i < streams; ++i) {
      sum = fma(splat(pre[i]), access.read(x + i * stream_stride + column), sum);
    }
    access.write(u + column, sum);
  });
}

inline void add_scaled(const float* row, float weight, float* sums, int64_t count) {
  for_each_pair({0, count}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    access.write(sums + column,
                 fma(splat(weight), access.read(row + column), access.read(sums + column)));
  });
}

// `x` starts at the token's streams.
inline void mix_token(const MixJob& job, const Rows& x, int64_t token, const float* pre,
                      Range columns) {
  core::with_type(job.x.dtype, [&]<class T>() {
    T* const u = job.u.at<T>(token);
    with_streams(job.streams, [&](auto streams) {
      mix_row(x.at<T>(0), x.stream_stride, streams, pre, u, columns, job.bypass_cache);
    });
    if (job.norm_weight != nullptr) normalise_row(u, u, job.width, job.norm_weight, job.norm_eps);
  });
}

inline void mix(const MixJob& job, Range tokens, Range columns) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    mix_token(job, job.x.from(token), token, job.pre.at(token), columns);
  }
  if (job.bypass_cache) finish_bypassing();
}

}  // namespace plait::cpu::PLAIT_ISA
