// The sums of 32 rows of a weight by a tile of activations: `linear`'s tree, on AMX.
#pragma once

#include "cpu/kernels/linear/amx/operands.h"
#include "cpu/kernels/linear/gemm.h"

namespace plait::cpu::PLAIT_ISA {

// A row of 1, 16 or 32 sums for each of the weight's, with no gaps. That is the tile's width.
using TileSums = Vec[2 * kTileSide];
using TileTotals = TileSums[kSliceDepth];

// A pair of vectors for each run, with one row of the weight in each lane.
struct StripScales {
  static constexpr int64_t kMostRuns = 64;

  void read(const StoredWeight& weight, Range rows, Range runs) {
    for (int64_t half = 0; half * kLanes < length(rows); ++half) {
      read_scales(weight, rows.begin + half * kLanes, runs, of_run[0] + half, 2);
    }
  }

  Vec of_run[kMostRuns + kSpareScales][2];
};

// Adds `runs` to the totals. multiply(run) adds one run's products to the tile registers. `scales`
// is null if they need none.
template <int kWidth>
PLAIT_INLINE void add_runs_by_tiles(const LinearJob& job, Range runs, const StripScales* scales,
                                    TileTotals& all, TileSums& sums, const auto& multiply) {
  constexpr bool kIsWide = kWidth > kLanes;
  constexpr int64_t kStride = kWidth * sizeof(float);
  constexpr int kVectors = 2 * kWidth;
  static constexpr TileSums kZeros = {};
  // Leaving the tile registers is slow, so four runs that share a scale are added up first.
  const int64_t together = job.weight.block_runs % kQuad == 0 ? kQuad : 1;
  const int64_t skipped = job.weight.skipped_runs;
  for_each_slice_part(job, runs, [&](const SlicePart& part) PLAIT_INLINE_LAMBDA {
    Vec* const totals = all[part.depth];
    const Vec* so_far = part.is_first ? kZeros : totals;
    const bool is_scaled = scales != nullptr && length(part.runs) > 0;
    int64_t run = part.runs.begin;
    do {
      const int64_t first = run;
      const int64_t end = core::min(
          is_scaled ? ((run + skipped) | (together - 1)) + 1 - skipped : job.runs, part.runs.end);
      is_scaled || part.is_first ? zero_tile_sums() : load_tile_sums(totals, kStride, kIsWide);
      for (; run < end; ++run) multiply(run);
      store_tile_sums(is_scaled ? sums : totals, kStride, kIsWide);
      if (!is_scaled) break;
      const Vec* const scale = scales->of_run[first - runs.begin];
      PLAIT_UNROLL
      for (int k = 0; k < kVectors; ++k) {
        const Vec factor = kWidth == 1
                               ? scale[k]
                               : splat(reinterpret_cast<const float*>(scale)[k * kLanes / kWidth]);
        totals[k] = fma(sums[k], factor, so_far[k]);
      }
      so_far = totals;
    } while (run < part.runs.end);
    for (int depth = part.depth; depth > part.depth - part.merges; --depth) {
      PLAIT_UNROLL
      for (int k = 0; k < kVectors; ++k) all[depth - 1][k] += all[depth][k];
    }
  });
}

template <int kWidth>
[[gnu::noinline]] void store_totals(const LinearJob& job, Range rows, int64_t column,
                                    const TileSums& totals) {
  if constexpr (kWidth == 1) return store_results(job, rows.begin, column, {totals[0], totals[1]});
  for (int64_t first = 0; first < length(rows); first += kLanes) {
    Vec results[kLanes][2];
    for (const int half : {0, 1}) {
      const Vec* const from = totals + half * kWidth + first / kLanes;
      for_each_transposed([&](int i) PLAIT_INLINE_LAMBDA { return from + i * kWidth / kLanes; },
                          [&](int r, Vec values)
                              PLAIT_INLINE_LAMBDA { results[r][half] = values; });
    }
    for (int64_t r = 0; r < core::min(length(rows) - first, kLanes); ++r) {
      store_results(job, rows.begin + first + r, column, {results[r][0], results[r][1]});
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
