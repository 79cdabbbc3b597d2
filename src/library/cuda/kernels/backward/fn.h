// fn's gradient: the tokens' factors times their streams, on tensor cores, with the tokens as the
// inner dimension. A warp keeps the sums of 24 rows by 64 columns in its registers.
#pragma once

#include "cuda/backward_jobs.h"
#include "cuda/kernels/tile.h"

namespace plait::cuda {

inline constexpr int kStripColumns = 8 * kPack;
inline constexpr int kStepTokens = 16;  // four for each lane

PLAIT_INLINE int64_t warps_per_slice(const FnGradJob& job) {
  return core::divide_up(job.extent.width, kStripColumns) * job.extent.streams *
         core::divide_up(job.terms.logits, kGroupRows);
}

using StripSums = float[kRowTiles][kPack][4];

// The lanes hold packs of four tokens, and the cores want each column's tokens side by side.
PLAIT_DEVICE void add_outer_products(const Split<4> (&factors)[kRowTiles],
                                     const Pack<core::BFloat16> (&x)[4], StripSums& sums) {
  PLAIT_UNROLL
  for (int e = 0; e < kPack; ++e) {
    const uint32_t halves = e % 2 == 0 ? 0x5410 : 0x7632;
    const uint32_t tokens[2] = {__byte_perm(x[0].words[e / 2], x[1].words[e / 2], halves),
                                __byte_perm(x[2].words[e / 2], x[3].words[e / 2], halves)};
    PLAIT_UNROLL
    for (int q = 0; q < kRowTiles; ++q) {
      const auto& [high, low] = factors[q];
      mma(core::BFloat16{}, sums[q][e], {high.words[0], low.words[0], high.words[1], low.words[1]},
          tokens);
    }
  }
}

template <class T>
PLAIT_DEVICE void add_outer_products(const Split<4> (&factors)[kRowTiles], const Pack<T> (&x)[4],
                                     StripSums& sums) {
  Pack<core::BFloat16> high[4];
  Pack<core::BFloat16> low[4];
  PLAIT_UNROLL
  for (int k = 0; k < 4; ++k) {
    const Split<> parts = split(widen(x[k]));
    high[k] = parts.high;
    low[k] = parts.low;
  }
  add_outer_products(factors, high, sums);
  add_outer_products(factors, low, sums);
}

// What a lane reads in one step. Beyond the arrays' ends it is zero.
template <class T>
struct OuterInput {
  Pack<T> x[4];
  Floats<4> factors[kRowTiles];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    fn_backward_kernel(const __grid_constant__ FnGradJob job) {
  constexpr int kPrefetchTokens = 6 * kStepTokens;
  const Extent& extent = job.extent;
  const int64_t warp = int64_t{block_index()} * kWarps + warp_index();
  const int64_t slice = warp / warps_per_slice(job);
  if (slice >= job.slices) return;
  const int64_t strips = core::divide_up(extent.width, kStripColumns);
  const int64_t role = warp % warps_per_slice(job);
  const int64_t strip = role % strips * kStripColumns;
  const int64_t stream = role / strips % extent.streams;
  const int64_t row = role / strips / extent.streams * kGroupRows + lane_index() / 4;
  const int64_t column = strip + lane_index() / 4 * kPack;
  const core::Range tokens = core::up_to(slice * job.slice_tokens, job.slice_tokens, extent.tokens);

  const auto load_step = [&](int64_t first) {
    OuterInput<T> input = {};
    PLAIT_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int64_t token = first + lane_index() % 4 * 4 + k;
      if (token >= tokens.end) continue;
      if (column < extent.width) input.x[k] = load(job.x.at<T>(token, stream, column));
      const float* const factors = job.terms.factors(token) + row;
      PLAIT_UNROLL
      for (int q = 0; q < kRowTiles; ++q) {
        if (row + 8 * q < job.terms.logits) input.factors[q].at[k] = factors[8 * q];
      }
    }
    return input;
  };
  StripSums sums = {};
  OuterInput<T> next = load_step(tokens.begin);
  for (int64_t first = tokens.begin; first < tokens.end; first += kStepTokens) {
    const OuterInput<T> now = next;
    next = load_step(first + kStepTokens);
    const int64_t ahead = first + kPrefetchTokens + lane_index() % kStepTokens;
    const int64_t line = strip + lane_index() / kStepTokens * (128 / sizeof(T));
    if (ahead < tokens.end && line < core::min(strip + kStripColumns, extent.width)) {
      prefetch_to_l2(job.x.at<T>(ahead, stream, line));
    }
    const Split<4> factors[] = {split(now.factors[0]), split(now.factors[1]),
                                split(now.factors[2])};
    add_outer_products(factors, now.x, sums);
  }

  PLAIT_UNROLL
  for (int k = 0; k < 2 * kRowTiles; ++k) {
    const int64_t own_row = row + k / 2 * 8;
    const int64_t own_column = strip + (lane_index() % 4 * 2 + k % 2) * kPack;
    if (own_row >= job.terms.logits || own_column >= extent.width) continue;
    Floats<> values;
    PLAIT_UNROLL
    for (int e = 0; e < kPack; ++e)
      values.at[e] = sums[k / 2][e][k % 2] + sums[k / 2][e][k % 2 + 2];
    const int64_t line = (slice * job.terms.logits + own_row) * extent.streams + stream;
    store(job.sums + line * extent.width + own_column, narrow<float>(values));
  }
}

}  // namespace plait::cuda
