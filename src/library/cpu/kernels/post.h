// Writes new streams from a sublayer's output and the old ones: mhc_post, static post and res.
// Every form reads a column of all streams before it writes that column, so out may be x.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/copy.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// Strips end where the output's cache lines do, so that no line is written in two visits.
template <class T, class Body>
PLAIT_INLINE void for_each_strip(Range columns, const T* out, const Body& body) {
  const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out) % 128 / sizeof(T));
  for (int64_t begin = columns.begin; begin < columns.end;) {
    const Range strip = core::up_to(begin, kStrip - (begin + skew) % kStrip, columns.end);
    body(strip);
    begin = strip.end;
  }
}

// out[j] = post[j] * y, plus x[j] if there is an x.
template <class T, class Y, bool kHasX>
void post_without_comb(const PostJob& job, int64_t token, Range columns) {
  const Y* const y = job.y.at<Y>(token);
  for_each_strip(columns, job.out.at<T>(token), [&](Range strip) {
    for (int64_t j = 0; j < job.streams; ++j) {
      const Vec gate = splat(job.post.at(token)[j]);
      const T* const x = kHasX ? job.x.at<T>(token, j) : nullptr;
      T* const out = job.out.at<T>(token, j);
      map_columns<Y>(strip, out, job.bypass_cache,
                     [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
                       const Pair update = access.read(y + column);
                       if constexpr (kHasX) {
                         access.write(out + column, fma(gate, update, access.read(x + column)));
                       } else {
                         access.write(out + column, gate * update);
                       }
                     });
    }
  });
}

// Four streams of part-written lines would overwhelm the write-combining buffers.
inline constexpr bool kStoresWholeLines = sizeof(Vec) == 64;

// Where a token's streams go, from the first of some columns on.
template <class T>
struct Destination {
  T* data = nullptr;
  int64_t stream_stride = 0;
};

// Four streams fit in registers. `copy`, unless null, gets the result too, through the cache.
template <class T, class Y, bool kHasY>
void blend_four_streams(const PostJob& job, int64_t token, Range columns, Destination<T> out,
                        bool bypass_cache, Destination<T> copy = {}) {
  bypass_cache &= kStoresWholeLines;
  const bool is_far = job.bypass_cache;
  constexpr int kStreams = 4;
  const Y* const y = kHasY ? job.y.at<Y>(token) + columns.begin : nullptr;
  const T* const x = job.x.at<T>(token) + columns.begin;
  const int64_t x_stride = job.x.stream_stride;
  Vec post[kStreams] = {};
  Vec comb[kStreams][kStreams];
  for (int i = 0; i < kStreams; ++i) {
    if constexpr (kHasY) post[i] = splat(job.post.at(token)[i]);
    for (int j = 0; j < kStreams; ++j) comb[i][j] = splat(job.comb.at(token, i)[j]);
  }
  const auto body = [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    Pair sums[kStreams];
    PLAIT_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      if (is_far) __builtin_prefetch(x + i * x_stride + column + 256);
      const Pair source = access.read(x + i * x_stride + column);
      PLAIT_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        sums[j] = i == 0 ? comb[i][j] * source : fma(comb[i][j], source, sums[j]);
      }
    }
    if constexpr (kHasY) {
      const Pair update = access.read(y + column);
      PLAIT_UNROLL
      for (int j = 0; j < kStreams; ++j) sums[j] = fma(post[j], update, sums[j]);
    }
    PLAIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      access.write(out.data + j * out.stream_stride + column, sums[j]);
      if (kStoresWholeLines && copy.data != nullptr)
        through_cache(access).write(copy.data + j * copy.stream_stride + column, sums[j]);
    }
  };
  map_columns<Y>({0, length(columns)}, out.data, bypass_cache, body);
}

// Padded, so that the streams' copies fall into different cache sets.
inline constexpr int64_t kStripStride = kStrip + 32;

// Copies past the cache. Reads would stand still meanwhile, so it fetches as much from `next`.
template <class T>
void write_past_cache(const T* from, T* to, int64_t count, const T* next) {
  constexpr int64_t kStep = 32 * sizeof(float) / sizeof(T);
  const int64_t head = core::min(count, -reinterpret_cast<uintptr_t>(to) % 64 / sizeof(T));
  std::memcpy(to, from, head * sizeof(T));
  int64_t at = head;
  for (; at + kStep <= count; at += kStep) {
    prefetch(next + at);
    prefetch(next + at + kStep / 2);
    for (int64_t k = 0; k < 32; k += kPairLanes) {
      const Pair bits = FullAccess{}.read(reinterpret_cast<const float*>(from + at) + k);
      FullAccess<true>{}.write(reinterpret_cast<float*>(to + at) + k, bits);
    }
  }
  std::memcpy(to + at, from + at, (count - at) * sizeof(T));
}

template <class T, class Y, bool kHasY>
void post_four_streams(const PostJob& job, int64_t token, Range columns, float* workspace) {
  T* const out = job.out.at<T>(token);
  const int64_t stride = job.out.stream_stride;
  const auto copy_from = [&](int64_t column) {
    if (job.copy.data == nullptr) return Destination<T>{};
    return Destination<T>{job.copy.at<T>(token) + column, job.copy.stream_stride};
  };
  if (!job.bypass_cache || (kStoresWholeLines && stride * sizeof(T) % 64 == 0)) {
    blend_four_streams<T, Y, kHasY>(job, token, columns, {out + columns.begin, stride},
                                    job.bypass_cache, copy_from(columns.begin));
    return;
  }
  for_each_strip(columns, out, [&](Range strip) {
    Destination<T> staged = copy_from(strip.begin);
    if (staged.data == nullptr) staged = {reinterpret_cast<T*>(workspace), kStripStride};
    blend_four_streams<T, Y, kHasY>(job, token, strip, staged, false);
    for (int64_t j = 0; j < 4; ++j) {
      write_past_cache(staged.data + j * staged.stream_stride, out + j * stride + strip.begin,
                       length(strip), job.x.at<T>(token, j) + strip.end);
    }
  });
}

// Any other number waits in workspace, a strip at a time.
template <class T, class Y, bool kHasY>
void post_any_streams(const PostJob& job, int64_t token, Range columns, float* workspace) {
  const int64_t streams = job.streams;
  const int64_t comb_stride = job.comb.stream_stride;
  for_each_strip(columns, job.out.at<T>(token), [&](Range strip) {
    for (int64_t i = 0; i < streams; ++i) {
      convert(job.x.at<T>(token, i) + strip.begin, workspace + i * kStripStride, length(strip));
    }
    const Y* const y = kHasY ? job.y.at<Y>(token) + strip.begin : nullptr;
    for (int64_t j = 0; j < streams; ++j) {
      const float* const comb = job.comb.at(token) + j;
      const Vec gate = splat(kHasY ? job.post.at(token)[j] : 0);
      T* const out = job.out.at<T>(token, j) + strip.begin;
      map_columns<float, Y>({0, length(strip)}, out, job.bypass_cache,
                            [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
                              Pair sum = splat(comb[0]) * access.read(workspace + column);
                              for (int64_t i = 1; i < streams; ++i) {
                                const Pair source =
                                    access.read(workspace + i * kStripStride + column);
                                sum = fma(splat(comb[i * comb_stride]), source, sum);
                              }
                              if constexpr (kHasY) sum = fma(gate, access.read(y + column), sum);
                              access.write(out + column, sum);
                            });
    }
  });
}

template <class T, class Y, bool kHasY>
void post_tokens(const PostJob& job, Range tokens, Range columns, float* workspace) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (job.x.data == nullptr) {
      post_without_comb<T, T, false>(job, token, columns);
    } else if (job.comb.data == nullptr) {
      post_without_comb<T, Y, true>(job, token, columns);
    } else if (job.streams == 4) {
      post_four_streams<T, Y, kHasY>(job, token, columns, workspace);
    } else {
      post_any_streams<T, Y, kHasY>(job, token, columns, workspace);
    }
  }
}

inline void post(const PostJob& job, Range tokens, Range columns, float* workspace) {
  core::with_type(job.out.dtype, [&]<class T>() {
    if (job.y.data == nullptr) {
      post_tokens<T, T, false>(job, tokens, columns, workspace);
    } else {
      core::with_type(job.y.dtype,
                      [&]<class Y>() { post_tokens<T, Y, true>(job, tokens, columns, workspace); });
    }
  });
  if (job.bypass_cache) finish_bypassing();
}

}  // namespace plait::cpu::PLAIT_ISA
