// Sums of outer products: the two matrix multiplications of the projection's backward pass.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/tile.h"

namespace plait::cpu::PLAIT_ISA {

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
template <int kRows, class Finish>
PLAIT_INLINE void outer_tile(const float* factors, int64_t stride, const float* panel,
                             int64_t depth, const Finish& finish) {
  RegisterTile<kRows, 2> tile;
  for (const float* const end = panel + depth * kPairLanes; panel != end; panel += kPairLanes) {
    tile.add([&](int r) PLAIT_INLINE_LAMBDA { return factors[r]; },
             [&](int v) PLAIT_INLINE_LAMBDA { return load(panel + v * kLanes); });
    factors += stride;
  }
  PLAIT_UNROLL
  for (int r = 0; r < kRows; ++r) finish(r, Pair{tile.at(r, 0), tile.at(r, 1)});
}

// Calls tile.template operator()<kRows>(first) for tiles that cover `rows`, and perhaps a few more.
template <class Tile>
PLAIT_INLINE void for_each_outer_tile(int64_t rows, const Tile& tile) {
  int64_t first = 0;
  for (; rows - first > kTallTile - 2; first += kTallTile)
    tile.template operator()<kTallTile>(first);
  for (; first < rows; first += 4) tile.template operator()<4>(first);
}

// Adds one chunk of tokens to the total, whose rows are padded to whole pairs. Each panel stays in
// the first-level cache for all of those rows.
[[gnu::noinline]] inline void add_outer_chunk(const OuterSumJob& job, Range chunk,
                                              const float* panel, float* total, int64_t width,
                                              RowPrefetcher& prefetcher) {
  const float* const factors = job.factors.at(chunk.begin);
  const int64_t stride = job.total.token_stride;
  const int64_t rows = job.rows;
  const bool adds = job.adds || chunk.begin > 0;
  for (float* const end = total + width; total < end; total += kPairLanes) {
    for_each_outer_tile(rows, [&]<int kRows>(int64_t first) PLAIT_INLINE_LAMBDA {
      prefetcher.fetch(512);
      for (int r = 0; r < kRows; ++r) __builtin_prefetch(total + (first + r) * stride);
      outer_tile<kRows>(factors + first, job.factors.token_stride, panel, length(chunk),
                        [=](int r, Pair sum) PLAIT_INLINE_LAMBDA {
                          float* const to = total + (first + r) * stride;
                          if (first + r < rows)
                            FullAccess{}.write(to, (adds ? FullAccess{}.read(to) : Pair{}) + sum);
                        });
    });
    panel += panel_stride(length(chunk));
  }
}

inline void outer_sum(const OuterSumJob& job, int64_t tokens, int64_t stream, Range columns,
                      float* workspace) {
  Rows values = job.values;
  values.data += stream * values.stream_stride * core::size_of(values.dtype);
  for (int64_t first = 0; first < tokens; first += kTokenChunk) {
    const Range chunk = core::up_to(first, kTokenChunk, tokens);
    pack_panels(values, chunk, 0, columns, workspace);
    RowPrefetcher prefetcher(workspace);
    prefetcher.add(values, core::up_to(chunk.end, kTokenChunk, tokens), 1, columns);
    add_outer_chunk(job, chunk, workspace, job.total.at(0, stream) + columns.begin, length(columns),
                    prefetcher);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
