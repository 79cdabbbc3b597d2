// The sums of 32 rows of a weight by a tile of activations: `linear`'s tree, on AMX.
#pragma once

#include "cpu/kernels/linear/amx/operands.h"
#include "cpu/kernels/linear/gemm.h"

namespace plait::cpu::PLAIT_ISA {

// A row for each of the weight's, at each depth of slices.
using TileTotals = Pair[kSliceDepth][kTileSide];

// A pair of vectors for each run, with one row of the weight in each lane.
struct StripScales {
  static constexpr int64_t kMostRuns = 64;

  void read(const StoredWeight& weight, Range rows, Range runs) {
    for (int64_t half = 0; half * kLanes < length(rows); ++half) {
      read_scales(weight, rows.begin + half * kLanes, runs, &of_run->low + half, 2);
    }
  }

  Pair of_run[kMostRuns + kSpareScales];
};

// Adds `runs` to the totals. multiply(run) adds one run's products to the tile registers. `scales`
// is null if they need none. Only the low half of each row is used, unless `kIsWide`.
template <bool kIsWide>
PLAIT_INLINE void add_runs_by_tiles(const LinearJob& job, Range runs, const StripScales* scales,
                                    TileTotals& all, Pair (&sums)[kTileSide],
                                    const auto& multiply) {
  const auto for_each_vector = [](const auto& visit) PLAIT_INLINE_LAMBDA {
    PLAIT_UNROLL
    for (int i = 0; i < kTileSide; ++i) {
      visit(i, &Pair::low);
      if (kIsWide) visit(i, &Pair::high);
    }
  };
  // Leaving the tile registers is slow, so four runs that share a scale are added up first.
  const int64_t block_runs = job.weight.block_runs;
  const int64_t together = block_runs % kQuad == 0 || block_runs >= job.runs ? kQuad : 1;
  for_each_slice_part(job, runs, [&](const SlicePart& part) PLAIT_INLINE_LAMBDA {
    Pair* const totals = all[part.depth];
    const bool scales_sums = scales != nullptr && length(part.runs) > 0;
    int64_t run = part.runs.begin;
    do {
      const int64_t first = run;
      const int64_t end =
          core::min(scales_sums ? (run | (together - 1)) + 1 : job.runs, part.runs.end);
      scales_sums || part.is_first ? zero_tile_sums() : load_tile_sums(totals, kIsWide);
      for (; run < end; ++run) multiply(run);
      store_tile_sums(scales_sums ? sums : totals, kIsWide);
      if (!scales_sums) break;
      static constexpr Pair kZeros[kTileSide] = {};
      const Pair* const so_far = part.is_first && first == part.runs.begin ? kZeros : totals;
      const auto* const scale = reinterpret_cast<const float*>(scales->of_run + first - runs.begin);
      for_each_vector([&](int i, Vec Pair::* half) PLAIT_INLINE_LAMBDA {
        totals[i].*half = fma(sums[i].*half, splat(scale[i]), so_far[i].*half);
      });
    } while (run < part.runs.end);
    for (int depth = part.depth; depth > part.depth - part.merges; --depth) {
      for_each_vector([&](int i, Vec Pair::* half)
                          PLAIT_INLINE_LAMBDA { all[depth - 1][i].*half += all[depth][i].*half; });
    }
  });
}

[[gnu::noinline]] inline void store_totals(const LinearJob& job, Range rows, int64_t column,
                                           const TileTotals& all) {
  for (int64_t first = 0; first < length(rows); first += kLanes) {
    Pair results[kLanes];
    for (const int half : {0, 1}) {
      const Vec* const from = &all[0][half * kLanes].low + first / kLanes;
      for_each_transposed([&](int i) PLAIT_INLINE_LAMBDA { return from + 2 * i; },
                          [&](int r, Vec values)
                              PLAIT_INLINE_LAMBDA { (&results[r].low)[half] = values; });
    }
    for (int64_t r = 0; r < core::min(length(rows) - first, kLanes); ++r) {
      store_results(job, rows.begin + first + r, column, results[r]);
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
