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
        Whole{}.write(to, access.read(values + column));
        to += stride;
      });
    }
  });
}

// sums[r] = the sum, for k below `depth` in order, of factors[k * stride + r] * panel's row k.
PLAIT_INLINE void outer_tile(const float* factors, int64_t stride, const float* panel,
                             int64_t depth, Pair (&sums)[kOuterRows]) {
  PLAIT_UNROLL
  for (Pair& sum : sums) sum = Pair{};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) {
    const Pair values = Whole{}.read(panel + k * kPairLanes);
    PLAIT_UNROLL
    for (int r = 0; r < kOuterRows; ++r) {
      const Vec factor = splat(factors[k * stride + r]);
      accumulate(sums[r].low, factor, values.low);
      accumulate(sums[r].high, factor, values.high);
    }
  }
}

inline void outer_sum(const OuterSumJob& job, int64_t tokens, int64_t stream, Range columns,
                      float* scratch) {
  const int64_t factor_stride = job.factors.token_stride;
  const int64_t total_stride = job.total.token_stride;
  for (int64_t first = 0; first < tokens; first += kTokenChunk) {
    const Range chunk = core::up_to(first, kTokenChunk, tokens);
    pack_panels(job.values, chunk, stream, columns, scratch);
    for (int64_t row = 0; row < job.rows; row += kOuterRows) {
      const float* const factors = job.factors.at(first) + row;
      const int64_t rows = job.rows - row;
      float* const total = job.total.at(row, stream);
      const float* panel = scratch;
      for_each_pair(columns, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
        Pair sums[kOuterRows];
        outer_tile(factors, factor_stride, panel, length(chunk), sums);
        panel += panel_stride(length(chunk));
        PLAIT_UNROLL
        for (int r = 0; r < kOuterRows; ++r) {
          float* const to = total + r * total_stride + column;
          if (r < rows) access.write(to, access.read(to) + sums[r]);
        }
      });
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
