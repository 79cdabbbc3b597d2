// The tree of sums above the runs, as a small program with a step for each run.
//
// Sums that wait for a neighbour are kept on a stack of levels. For eight slices of one run each:
//
//   run      0  1  2  3  4  5  6  7
//   level    0  1  1  2  1  2  2  3
//   merges   0  1  0  2  0  1  0  3     each adds the top level to the one below it
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/product_job.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// The runs that share a scale are added up on a level of their own, a quad at a time.
inline constexpr int kSharedScaleLevel = 4;

PLAIT_INLINE constexpr int levels_of(int slices) {
  return std::max<int>(std::bit_width<unsigned>(slices), kSharedScaleLevel + 1);
}

struct RunStep {
  int32_t block;        // of scales
  uint8_t level;        // to which the run's sum is added,
  bool starts_level;    // or written
  uint8_t slice_level;  // which gets the shared scale's level, times that scale,
  bool starts_slice;    // in the same way,
  bool ends_share;      // after this run
  uint8_t merges;
  uint8_t left_in_quad;  // runs, with this one
};

PLAIT_INLINE bool has_scale_for_each_run(const WeightMatrix& weight) {
  return weight.scales.data != nullptr && weight.scales.block_runs % kQuadRuns != 0;
}

// Writes the steps of `runs`. Slices that have none of them are left out, as they would add zero.
inline void write_steps(const WeightMatrix& weight, Range runs, RunStep* steps) {
  const bool shares_scales = weight.scales.data != nullptr && !has_scale_for_each_run(weight);
  const int64_t block_runs = weight.scales.block_runs;
  const int64_t in_first_block = runs.begin + weight.first_run % block_runs;
  auto block = static_cast<int32_t>(in_first_block / block_runs);
  int64_t left_in_block = block_runs - in_first_block % block_runs;
  unsigned waiting[levels_of(kMostTreeSlices)] = {};  // a slice of each level's sum
  int level = -1;
  const unsigned slices = weight.slices;
  for (unsigned slice = 0; slice < slices; ++slice) {
    const auto start_of = [&](int64_t of) {
      return std::clamp((of * weight.whole_runs >> std::countr_zero(slices)) - weight.first_run,
                        runs.begin, runs.end);
    };
    const Range own = {start_of(slice), slice + 1 < slices ? start_of(slice + 1) : runs.end};
    if (length(own) == 0) continue;
    // Two sums are merged unless this slice is a nearer relative of the second than the first is.
    for (; level > 0 && (waiting[level - 1] ^ waiting[level]) < (waiting[level] ^ slice); --level)
      ++steps[-1].merges;
    waiting[++level] = slice;
    const auto own_level = static_cast<uint8_t>(level);
    bool starts_slice = true;
    for (int64_t run = own.begin; run < own.end; ++run, ++steps) {
      const int64_t place = (weight.first_run + run) % kQuadRuns;
      const auto left = static_cast<uint8_t>(core::min(kQuadRuns - place, own.end - run));
      *steps = {block, own_level, run == own.begin, own_level, starts_slice, false, 0, left};
      if (shares_scales) {
        steps->level = kSharedScaleLevel;
        steps->starts_level |= place == 0;
        steps->ends_share = left == 1;
        starts_slice &= !steps->ends_share;
      }
      if (--left_in_block == 0) ++block, left_in_block = block_runs;
    }
  }
  steps[-1].merges = level;
}

// The stack of one group of columns. A level has kGroupColumns floats for each row.
struct Totals {
  float* data;
  int64_t level_stride;

  [[nodiscard]] PLAIT_INLINE float* at(int level) const { return data + level * level_stride; }
};

// Does the rest of a step, once the run's sum is on its level. `scales` are the run's.
[[gnu::noinline]] inline void close_step(RunStep step, Totals totals, int64_t rows, Range columns,
                                         const float* scales) {
  for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
    float* top = totals.at(step.slice_level) + column;
    if (step.ends_share) {
      const Vec scale = load(scales + column);
      const float* const shared = totals.at(kSharedScaleLevel) + column;
      for (int64_t at = 0; at < rows * kGroupColumns; at += kGroupColumns)
        store_one(top + at,
                  fma(load(shared + at), scale, step.starts_slice ? Vec{} : load(top + at)));
    }
    for (int merge = 0; merge < step.merges; ++merge, top -= totals.level_stride) {
      float* const below = top - totals.level_stride;
      for (int64_t at = 0; at < rows * kGroupColumns; at += kGroupColumns)
        store_one(below + at, load(below + at) + load(top + at));
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
