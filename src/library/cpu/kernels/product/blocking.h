// Decides how a task is cut into blocks that suit the caches. None of it can change a result.
//
// A few rows are bound by reading the weights. They take one group of columns at a time, from one
// end of K to the other, and whatever must be packed or decoded stays in the first-level cache.
// Many rows are bound by arithmetic. A wide block of weights is decoded into the second-level
// cache, and the rows pass by it, a band at a time.
#pragma once

#include <algorithm>

#include "cpu/kernels/product/fp32_unit.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kSmallBlockBytes = 16 << 10;
inline constexpr int64_t kLargeBlockBytes = 256 << 10;
inline constexpr int64_t kMostBlockRuns = 32;
inline constexpr int64_t kMostStreamedRuns = 256;  // where the weights pass through no buffer
// Blocks are wider than usual if K is short, so that the results are written in long lines.
inline constexpr int64_t kMostBlockColumns = 1024;
// A few rows read a weight along N in lines of this many columns.
inline constexpr int64_t kMostStoredColumns = 2048;
// A few rows are packed once for all the blocks, if they fit in this.
inline constexpr int64_t kMostKeptFloats = 512 << 10;
// A transposed x is always packed this many rows at a time, so as to use its cache lines whole.
inline constexpr int64_t kMostBandRows = 96;

enum class RowSource : uint8_t {
  kInPlace,     // with one group of columns, packing fp32 would be much of the work
  kPackedOnce,  // for all of K
  kPackedByBand,
};

struct Blocking {
  TileKind tile;
  bool decodes = false;  // or else the tile reads the weight's own format
  RowSource rows{};
  int64_t band_rows = 0, block_columns = 0, block_runs = 0;
};

inline void block_for_many_rows(const ProductJob& job, const ProductTask& task, int64_t cell,
                                Blocking& blocking) {
  const int64_t cells = kLargeBlockBytes / cell;
  // bf16 pairs are multiplied so fast that packing x must be spread over more columns.
  const int64_t usual = cells * kGroupColumns / 16;
  const int64_t width =
      core::min(core::round_up(length(task.columns), kGroupColumns),
                std::clamp(cells / length(task.runs) * kGroupColumns, usual, kMostBlockColumns));
  const int64_t runs =
      core::round_up(core::min(cells / (width / kGroupColumns), kMostBlockRuns), kQuadRuns);
  // A short K leaves room for more rows, over which a band's own costs are spread.
  const int64_t row_bytes = 4 * (width + core::min(runs, length(task.runs)) * kRun);
  const int64_t height = blocking.tile.most_rows;
  const int64_t wanted = job.x_depth_stride != 0 ? kMostBandRows : 2 * kSmallBlockBytes / row_bytes;
  blocking.band_rows = core::min(
      blocking.band_rows, std::clamp<int64_t>(wanted / height, 1, kMostBandRows / height) * height);
  blocking.block_columns = width;
  blocking.block_runs = runs;
}

inline void block_for_few_rows(const WeightMatrix& weight, int64_t cell, Blocking& blocking) {
  const bool is_read_once = !blocking.decodes && blocking.band_rows <= blocking.tile.most_rows &&
                            (weight.layout != WeightLayout::kAlongK || blocking.tile.packs_weights);
  blocking.block_columns = kGroupColumns;
  if (weight.layout == WeightLayout::kAlongN && weight.line_stride > 4 * kLineBytes) {
    blocking.block_columns = blocking.decodes ? kBlockColumns : kMostStoredColumns;
    blocking.block_runs = sums_whole_quads(weight.format) ? kQuadRuns : 1;
  } else if (!is_read_once) {
    blocking.block_runs = kSmallBlockBytes / cell;
  } else {
    const bool fills_a_buffer = blocking.rows == RowSource::kPackedByBand ||
                                (weight.scales.data != nullptr && !blocking.tile.packs_weights);
    blocking.block_runs = fills_a_buffer ? kMostBlockRuns : kMostStreamedRuns;
  }
}

template <class Unit>
Blocking choose_blocking(const ProductJob& job, const ProductTask& task) {
  const WeightMatrix& weight = job.weight;
  const int64_t rows = length(task.rows);
  const bool is_one_group = length(task.columns) <= kGroupColumns;
  const bool fits = rows * length(task.runs) * kRun / Unit::kValuesPerWord <= kMostKeptFloats;
  const bool is_few = rows <= Unit::kFewRows && (fits || is_one_group);
  const bool is_in_place = kTakesAnyRowStride && is_one_group && job.x.dtype == PLAIT_FP32 &&
                           job.x.offsets == nullptr && job.x_depth_stride == 0 &&
                           weight.depth % kOctet == 0 && weight.depth > 0;
  Blocking blocking;
  blocking.tile = is_few || is_one_group ? Unit::direct_tile(weight, task) : TileKind{};
  blocking.decodes = blocking.tile.multiply == nullptr;
  if (blocking.decodes) blocking.tile = {Unit::multiply, Unit::kRows};
  if (kLanes == 8 && core::divide_up(length(task.columns), kLanes) == 3)
    blocking.tile.most_rows = kShortTile;
  blocking.rows = is_in_place               ? RowSource::kInPlace
                  : is_few && !is_one_group ? RowSource::kPackedOnce
                                            : RowSource::kPackedByBand;
  blocking.band_rows = rows;
  const int64_t cell = cell_bytes(blocking.decodes ? Unit::kDecoded : weight.format);
  is_few ? block_for_few_rows(weight, cell, blocking)
         : block_for_many_rows(job, task, cell, blocking);
  return blocking;
}

// Where a task keeps what, in floats from the start of its workspace. It suits every unit.
struct WorkspaceLayout {
  static constexpr int64_t kSpareRows = 16;  // which AMX may read

  WorkspaceLayout(const WeightMatrix& weight, int64_t task_rows) {
    const auto take = [&](int64_t bytes) {
      return std::exchange(end, end + core::round_up(bytes, kLineBytes) / 4);
    };
    const int64_t runs = runs_of(weight.depth);
    const int64_t band = core::min(task_rows, kMostBandRows);
    cells = take(2 * kLargeBlockBytes + kMostBlockColumns / kGroupColumns * kLineBytes);
    undecoded = take(kMostBlockRuns * cell_bytes(WeightFormat::kFp16));
    rows = take(4 * (std::max(core::min(band * runs * kRun, kMostKeptFloats),
                              band * kMostBlockRuns * kRun) +
                     kSpareRows * kRun));
    steps = take(runs * int64_t{sizeof(RunStep)});
    scales = take(kMostBlockColumns / kGroupColumns * weight.scales.packed_group_bytes());
    wide_scales = take(kMostStreamedRuns * kGroupColumns * 4);
    totals = take(
        4 * levels_of(weight.slices) *
        std::max((task_rows + kMostBandRows) * kBlockColumns, kShortTile * kMostStoredColumns));
  }

  int64_t end = 0;
  int64_t cells, undecoded, rows, steps, scales, wide_scales, totals;
};

}  // namespace plait::cpu::PLAIT_ISA
