// Sums of outer products: the two matrix multiplications of the projection's backward pass.
#pragma once

#include "cpu/jobs.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// A tile is this many rows by one pair of vectors: as many sums as the projection's tile has.
inline constexpr int kOuterRows = kTileTokens * kTileRows / 2;

// A panel is one pair of vectors from each of `rows` rows, and a cache line of skew.
PLAIT_INLINE int64_t panel_stride(int64_t rows) { return rows * kPairLanes + 16; }

inline int64_t panel_floats(int64_t rows, int64_t columns) {
  return core::divide_up(columns, kPairLanes) * panel_stride(rows);
}

inline void pack_panels(const Rows& from, Range rows, int64_t stream, Range columns,
                        float* panels) {
  const int64_t stride = panel_stride(length(rows));
  core::with_type(from.dtype, [&]<class T>() {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const T* const values = from.at<T>(row, stream) + columns.begin;
      const T* const later = row + 2 < rows.end ? values + 2 * from.token_stride : values;
      float* to = panels + (row - rows.begin) * kPairLanes;
      for_each_pair({0, length(columns)}, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
        prefetch(later + column);
        FullAccess{}.write(to, access.read(values + column));
        to += stride;
      });
    }
  });
}

// Calls finish(r, sum) with the sum, for k below `depth` in order, of factors[k * stride + r] times
// the panel's row k.
template <class Finish>
PLAIT_INLINE void outer_tile(const float* factors, int64_t stride, const float* panel,
                             int64_t depth, const Finish& finish) {
  // Not Pairs, which GCC would keep in memory.
  Vec low[kOuterRows];
  Vec high[kOuterRows];
  PLAIT_UNROLL
  for (int r = 0; r < kOuterRows; ++r) low[r] = high[r] = Vec{};
  for (const float* const end = panel + depth * kPairLanes; panel != end; panel += kPairLanes) {
    const Vec low_values = load(panel);
    const Vec high_values = load(panel + kLanes);
    PLAIT_UNROLL
    for (int r = 0; r < kOuterRows; ++r) {
      const Vec factor = splat(factors[r]);
      accumulate(low[r], factor, low_values);
      accumulate(high[r], factor, high_values);
    }
    factors += stride;
  }
  PLAIT_UNROLL
  for (int r = 0; r < kOuterRows; ++r) finish(r, Pair{low[r], high[r]});
}

// Adds one chunk of tokens to `rows` rows of the total, which are padded to whole pairs.
[[gnu::noinline]] inline void add_outer_rows(const float* factors, int64_t factor_stride,
                                             const float* panel, int64_t tokens, int64_t width,
                                             float* total, int64_t total_stride, int64_t rows) {
  for (float* const end = total + width; total < end; total += kPairLanes) {
    for (int64_t r = 0; r < rows; ++r) __builtin_prefetch(total + r * total_stride);
    outer_tile(factors, factor_stride, panel, tokens, [=](int r, Pair sum) PLAIT_INLINE_LAMBDA {
      float* const to = total + r * total_stride;
      if (r < rows) FullAccess{}.write(to, FullAccess{}.read(to) + sum);
    });
    panel += panel_stride(tokens);
  }
}

inline void outer_sum(const OuterSumJob& job, int64_t tokens, int64_t stream, Range columns,
                      float* workspace) {
  for (int64_t first = 0; first < tokens; first += kTokenChunk) {
    const Range chunk = core::up_to(first, kTokenChunk, tokens);
    pack_panels(job.values, chunk, stream, columns, workspace);
    for (int64_t row = 0; row < job.rows; row += kOuterRows) {
      add_outer_rows(job.factors.at(first) + row, job.factors.token_stride, workspace,
                     length(chunk), length(columns), job.total.at(row, stream) + columns.begin,
                     job.total.token_stride, core::min(kOuterRows, job.rows - row));
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
