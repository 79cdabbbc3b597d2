// Writes new streams from a sublayer's output and the old ones: mhc_post, static post and res.
// Every form reads a column of all streams before it writes that column, so out may be x.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/copy.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// Past the cache, strips end where the output's lines do, so that no line is written in two visits.
template <class T, class Body>
PLAIT_INLINE void for_each_strip(Range columns, const T* out, bool bypass_cache, const Body& body) {
  const auto skew =
      static_cast<int64_t>(bypass_cache ? reinterpret_cast<uintptr_t>(out) % 128 / sizeof(T) : 0);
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
  for_each_strip(columns, job.out.at<T>(token), job.bypass_cache, [&](Range strip) {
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

// A token's streams, from the first of some columns on.
template <class T>
struct Streams {
  T* data = nullptr;
  int64_t stride = 0;
};

// This many new streams are summed at once, in registers.
inline constexpr int kBlended = 4;

// Writes the new streams from `first` on. `copy`, unless null, gets them too, through the cache.
template <class T, class Y, bool kHasY, bool kIsFour>
void blend(const PostJob& job, int64_t token, Range columns, int64_t first, Streams<T> x,
           Streams<T> out, bool bypass_cache, Streams<T> copy = {}) {
  bypass_cache &= kStoresWholeLines;
  const bool is_far = job.is_from_memory && first == 0;
  // Streams that share a page confuse the hardware's prefetcher, so those of the next token are
  // due.
  const int64_t ahead = job.width * sizeof(T) < 4096 ? job.x.token_stride : 256;
  const int64_t sources = kIsFour ? 4 : job.streams;
  const int64_t targets = kIsFour ? 4 : core::min(job.streams - first, kBlended);
  const Y* const y = kHasY ? job.y.at<Y>(token) + columns.begin : nullptr;
  const int64_t comb_stride = job.comb.stream_stride;
  // Spare sums repeat the last target.
  const float* comb[kBlended];
  Vec post[kBlended] = {};
  Vec four_combs[4][kBlended];
  PLAIT_UNROLL
  for (int j = 0; j < kBlended; ++j) {
    const int64_t target = first + core::min(j, targets - 1);
    comb[j] = job.comb.at(token) + target;
    if constexpr (kHasY) post[j] = splat(job.post.at(token)[target]);
    for (int i = 0; i < 4 && kIsFour; ++i) four_combs[i][j] = splat(comb[j][i * comb_stride]);
  }
  const auto body = [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    Pair sums[kBlended];
    const auto add = [&](int64_t i, bool is_first) PLAIT_INLINE_LAMBDA {
      if (is_far) __builtin_prefetch(x.data + i * x.stride + column + ahead);
      const Pair source = access.read(x.data + i * x.stride + column);
      PLAIT_UNROLL
      for (int j = 0; j < kBlended; ++j) {
        const Vec weight = kIsFour ? four_combs[i][j] : splat(comb[j][i * comb_stride]);
        sums[j] = is_first ? weight * source : fma(weight, source, sums[j]);
      }
    };
    add(0, true);
    for (int64_t i = 1; i < sources; ++i) add(i, false);
    if constexpr (kHasY) {
      const Pair update = access.read(y + column);
      PLAIT_UNROLL
      for (int j = 0; j < kBlended; ++j) sums[j] = fma(post[j], update, sums[j]);
    }
    PLAIT_UNROLL
    for (int j = 0; j < kBlended; ++j) {
      if (j >= targets) continue;
      access.write(out.data + j * out.stride + column, sums[j]);
      if (kStoresWholeLines && kIsFour && copy.data != nullptr)
        through_cache(access).write(copy.data + j * copy.stride + column, sums[j]);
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

template <class T, class Y, bool kHasY, bool kIsFour>
void post_with_comb(const PostJob& job, int64_t token, Range columns, float* workspace) {
  const auto streams_of = [&](const Rows& rows, int64_t first, int64_t column) {
    if (rows.data == nullptr) return Streams<T>{};
    return Streams<T>{rows.at<T>(token, first) + column, rows.stream_stride};
  };
  const bool is_direct =
      !job.bypass_cache || (kStoresWholeLines && job.out.stream_stride * sizeof(T) % 64 == 0);
  const Streams<T> spare = {reinterpret_cast<T*>(workspace), kStripStride};
  const auto write = [&](Range some) {
    Streams<T> x = streams_of(job.x, 0, some.begin);
    if (job.streams > kBlended && job.x.data == job.out.data) {
      for (int64_t i = 0; i < job.streams; ++i)
        std::memcpy(spare.data + (kBlended + i) * spare.stride, x.data + i * x.stride,
                    length(some) * sizeof(T));
      x = {spare.data + kBlended * spare.stride, spare.stride};
    }
    const Streams<T> copy = streams_of(job.copy, 0, some.begin);
    for (int64_t first = 0; first < job.streams; first += kBlended) {
      const Streams<T> out = streams_of(job.out, first, some.begin);
      const Streams<T> to = is_direct ? out : copy.data != nullptr ? copy : spare;
      blend<T, Y, kHasY, kIsFour>(job, token, some, first, x, to, is_direct && job.bypass_cache,
                                  is_direct ? copy : Streams<T>{});
      for (int64_t j = 0; !is_direct && j < core::min(job.streams - first, kBlended); ++j) {
        write_past_cache(to.data + j * to.stride, out.data + j * out.stride, length(some),
                         job.x.at<T>(token, first + j) + some.end);
      }
    }
  };
  if (is_direct && job.streams <= kBlended) return write(columns);
  for_each_strip(columns, job.out.at<T>(token), job.bypass_cache, write);
}

template <class T, class Y, bool kHasY>
void post_tokens(const PostJob& job, Range tokens, Range columns, float* workspace) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (job.x.data == nullptr) {
      post_without_comb<T, T, false>(job, token, columns);
    } else if (job.comb.data == nullptr) {
      post_without_comb<T, Y, true>(job, token, columns);
    } else if (job.streams == 4) {
      post_with_comb<T, Y, kHasY, true>(job, token, columns, workspace);
    } else {
      post_with_comb<T, Y, kHasY, false>(job, token, columns, workspace);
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
