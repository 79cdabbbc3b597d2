// The loops of one task of a product, around a unit's tile:
//
//   for each block of columns, and of K
//     pack and decode the block's weights, unless the tile can read them where they lie
//     for each band of rows
//       pack the band
//       for each group of columns, and each tile of the band's rows: multiply
//       after the last block of K, finish the band's results
#pragma once

#include "cpu/kernels/product/blocking.h"
#include "cpu/kernels/product/epilogue.h"
#include "cpu/kernels/product/pack_weights.h"
#include "cpu/kernels/product/scales.h"

namespace plait::cpu::PLAIT_ISA {

template <class Unit>
class TaskLoops {
 public:
  TaskLoops(const ProductJob& job, const ProductTask& task, float* workspace)
      : job_(job),
        weight_(job.weight),
        task_(task),
        blocking_(choose_blocking<Unit>(job, task)),
        layout_(job.weight, length(task.rows)),
        workspace_(workspace),
        steps_(reinterpret_cast<RunStep*>(workspace + layout_.steps)),
        bands_(core::divide_up(length(task.rows), blocking_.band_rows)),
        // AMX writes the sums of 16 rows at a time.
        level_floats_(kGroupColumns * (Unit::kRows > kTallTile
                                           ? core::round_up(blocking_.band_rows, 16)
                                           : blocking_.band_rows)) {}

  // Returns false if the unit gives up.
  bool run() {
    write_steps(weight_, task_.runs, steps_);
    if (blocking_.rows == RowSource::kPackedOnce &&
        !unit_.pack(job_, task_.rows, task_.runs, workspace_ + layout_.rows))
      return false;
    for (Block block = block_at(task_.columns.begin, task_.runs.begin);
         length(block.columns) > 0;) {
      const Block next = block.runs.end < task_.runs.end
                             ? block_at(block.columns.begin, block.runs.end)
                             : block_at(block.columns.end, task_.runs.begin);
      if (!run_block(block, next)) return false;
      block = next;
    }
    return true;
  }

 private:
  static constexpr int64_t kRunWords = kRun / Unit::kValuesPerWord;

  struct Block {
    Range columns, runs;
    [[nodiscard]] int64_t groups() const { return core::divide_up(length(columns), kGroupColumns); }
  };

  // Where a tile finds a block of x.
  struct Band {
    const float* data;
    int64_t run_stride, row_stride, rows;
  };

  // Where a tile finds a block's weights.
  struct Cells {
    const std::byte* data;
    int64_t run_stride, group_stride;
  };

  [[nodiscard]] Block block_at(int64_t column, int64_t run) const {
    const int64_t into_quad =
        sums_whole_quads(weight_.format) ? (weight_.first_run + run) % kQuadRuns : 0;
    return {core::up_to(column, blocking_.block_columns, task_.columns.end),
            core::up_to(run, blocking_.block_runs - into_quad, task_.runs.end)};
  }
  [[nodiscard]] Range band_at(int64_t index) const {
    return core::up_to(task_.rows.begin + index * blocking_.band_rows, blocking_.band_rows,
                       task_.rows.end);
  }
  [[nodiscard]] std::byte* bytes_at(int64_t floats) const {
    return reinterpret_cast<std::byte*>(workspace_ + floats);
  }
  [[nodiscard]] int64_t tiles_of(int64_t rows) const {
    return core::divide_up(rows, blocking_.tile.most_rows);
  }

  bool run_block(const Block& block, const Block& next) {
    start_fetching(block, next);
    if (weight_.scales.data != nullptr) prepare_scales(block);
    if (!prepare_cells(block)) return false;
    for (int64_t index = 0; index < bands_; ++index) {
      const Range band = band_at(index);
      Band rows = {workspace_ + layout_.rows, length(band) * kRunWords, kRunWords, length(band)};
      if (blocking_.rows == RowSource::kPackedOnce) {
        rows.data += (block.runs.begin - task_.runs.begin) * rows.run_stride;
      } else if (blocking_.rows == RowSource::kInPlace) {
        rows = {job_.x.at<float>(band.begin) + block.runs.begin * kRun, kRun, job_.x.stride,
                length(band)};
      } else if (!unit_.pack(job_, band, block.runs, workspace_ + layout_.rows)) {
        return false;
      }
      if (bands_ > 1) {
        index + 1 < bands_ ? fetch_rows(band_at(index + 1), block.runs, block)
                           : fetch_rows(band_at(0), next.runs, block);
      }
      // With all of K in one block, a band is finished before the next begins.
      const bool is_whole = length(block.runs) == length(task_.runs);
      const int64_t place = is_whole ? 0 : index;
      const int64_t group_floats = levels_of(weight_.slices) * level_floats_;
      float* const totals = workspace_ + layout_.totals + place * block.groups() * group_floats;
      for (int64_t group = 0; group < block.groups(); ++group) {
        if (!is_whole && bands_ > 1) fetch_totals(block, totals + (group + 1) * group_floats);
        multiply(block, group, rows, totals + group * group_floats);
      }
      if (block.runs.end == task_.runs.end)
        finish_rows(job_.epilogue, band, block.columns, totals, group_floats);
    }
    return true;
  }

  void multiply(const Block& block, int64_t group, const Band& band, float* totals) {
    const int64_t last_values = core::min(weight_.depth - (block.runs.end - 1) * kRun, kRun);
    TileWork work = {
        .x = band.data,
        .x_stride = band.run_stride,
        .row_stride = band.row_stride,
        .cells = cells_.data + group * cells_.group_stride,
        .cell_stride = cells_.run_stride,
        .line_stride = weight_.line_stride,
        .steps = steps_ + (block.runs.begin - task_.runs.begin),
        .runs = length(block.runs),
        .last_octets = core::divide_up(last_values, kOctet),
        .rows = band.rows,
        .columns = core::min(length(block.columns) - group * kGroupColumns, kGroupColumns),
        .totals = {totals, level_floats_},
        .scales = scales_of(block, group),
        .scales_each_run = has_scale_for_each_run(weight_),
        .sums_quads = sums_whole_quads(weight_.format),
        .ahead = ahead_};
    // Tiles of nearly equal height, except that AMX's have 16 or 32 rows.
    const int64_t most = blocking_.tile.most_rows;
    for (int64_t left = band.rows; left > 0; left -= work.rows) {
      work.rows = left <= most                          ? left
                  : most > kTallTile || left > 8 * most ? most
                                                        : core::divide_up(left, tiles_of(left));
      blocking_.tile.multiply(work);
      work.x += work.rows * band.row_stride;
      work.totals.data += work.rows * kGroupColumns;
    }
  }

  [[nodiscard]] float* scales_of(const Block& block, int64_t group) const {
    return workspace_ + layout_.wide_scales +
           (weight_.scales.data == nullptr ? 0 : group * length(block.runs) * kGroupColumns);
  }

  void prepare_scales(const Block& block) {
    const Scales& scales = weight_.scales;
    const int64_t done = block.runs.begin - task_.runs.begin;
    for (int64_t group = 0; group < block.groups(); ++group) {
      if (done == 0) {
        scales_[group] =
            scales_of_group(weight_, block.columns.begin + group * kGroupColumns,
                            bytes_at(layout_.scales) + group * scales.packed_group_bytes());
      }
      scales_[group].widen(steps_ + done, length(block.runs), scales_of(block, group));
    }
    if (done == 0 && blocking_.rows == RowSource::kPackedOnce && !scales.is_packed &&
        scales.block_columns == 1) {
      const Range later = core::up_to(block.columns.end, kGroupColumns, task_.columns.end);
      ahead_[1] = {scales.data + later.begin * scales.stride, length(later), scales.row_bytes(),
                   scales.stride, length(task_.runs)};
    }
  }

  bool prepare_cells(const Block& block) {
    const bool decodes = blocking_.decodes;
    const bool is_along_k = weight_.layout == WeightLayout::kAlongK;
    const Cells stored = {weight_.cell(block.columns.begin, block.runs.begin), weight_.run_stride,
                          weight_.group_stride};
    cells_ = stored;
    if (!decodes && (!is_along_k || blocking_.tile.packs_weights)) return true;
    std::byte* const room = bytes_at(layout_.cells);
    const int64_t cell = cell_bytes(decodes ? Unit::kDecoded : weight_.format);
    // The spare line keeps the groups off each other's cache sets.
    cells_ = {room, cell, length(block.runs) * cell + kLineBytes};
    WeightFormat format = weight_.format;
    if (weight_.layout == WeightLayout::kAlongN) {
      widen_along_n(block, room);
      format = Unit::kDecoded;
    }
    for (int64_t group = 0; group < block.groups(); ++group) {
      const int64_t column = block.columns.begin + group * kGroupColumns;
      std::byte* const to = room + group * cells_.group_stride;
      Cells from = {to, cell_bytes(format), 0};
      if (is_along_k) {
        std::byte* const packed = from.run_stride == cell ? to : bytes_at(layout_.undecoded);
        with_format(format, [&]<WeightFormat kFormat>() {
          pack_along_k<kFormat>(weight_, column, block.runs, packed, ahead_[0]);
        });
        from.data = packed;
      } else if (weight_.layout == WeightLayout::kPacked) {
        from.data = stored.data + group * stored.group_stride;
      }
      if (!decodes || (from.data == to && !Unit::kInspectsWeights)) continue;
      if (!unit_.decode(
              format,
              {from.data, from.run_stride, to, length(block.runs),
               core::min(block.columns.end - column, kGroupColumns),
               has_scale_for_each_run(weight_) ? scales_of(block, group) : nullptr, ahead_[0]})) {
        return false;
      }
    }
    return true;
  }

  void widen_along_n(const Block& block, std::byte* room) const {
    const auto widen = [&]<class T>() {
      pack_along_n<T, Unit::kValuesPerWord>(weight_, block.columns, block.runs, room,
                                            cells_.group_stride);
    };
    if constexpr (Unit::kValuesPerWord == 2) {
      widen.template operator()<core::BFloat16>();
    } else {
      core::with_type(core::dtype_of(weight_.format), widen);
    }
  }

  void start_fetching(const Block& block, const Block& next) {
    const bool is_along_k = weight_.layout == WeightLayout::kAlongK;
    const bool is_narrow = length(task_.columns) <= kGroupColumns;
    const int64_t runs = length(block.runs);
    if (blocking_.tile.packs_weights) {
      if (is_narrow || weight_.run_stride != run_bytes(weight_.format)) return;
      // Each vector of columns fetches the next, in the order of its addresses.
      const bool goes_on = length(next.columns) > 0 && runs == length(task_.runs);
      ahead_[0] = {
          weight_.cell(block.columns.begin, block.runs.begin) + kLanes * weight_.line_stride,
          std::max<int64_t>(length(block.columns) - (goes_on ? 0 : kLanes), 0),
          runs * weight_.run_stride, weight_.line_stride,
          runs * core::divide_up(length(block.columns), kLanes)};
      return;
    }
    // A short tile fetches by itself what it reads in place, and the hardware follows narrow lines.
    const bool needs_no_help =
        weight_.layout == WeightLayout::kPacked
            ? length(task_.rows) <= (sums_whole_quads(weight_.format) ? 2 : kShortTile)
            : !is_along_k && (is_narrow || length(task_.rows) <= 2);
    if (!blocking_.decodes && needs_no_help) return;
    int64_t ticks = runs * bands_ * tiles_of(blocking_.band_rows);
    if (is_along_k) ticks += runs / strip_runs(weight_.format) * (kGroupColumns / kLanes);
    if (blocking_.decodes && weight_.format != Unit::kDecoded) ticks += runs;
    ahead_[0] = {weight_, next.columns, next.runs, block.groups() * ticks};
  }

  // With many rows, the sums so far have left the cache since the last block.
  void fetch_totals(const Block& block, const float* totals) const {
    const RunStep* const steps = steps_ + (block.runs.begin - task_.runs.begin);
    const RunStep& last = steps[length(block.runs) - 1];
    for (int level = core::min(last.slice_level - last.merges, steps->slice_level);
         level <= last.slice_level; ++level) {
      for (int64_t at = 0; at < level_floats_; at += kLineBytes / 4)
        __builtin_prefetch(totals + level * level_floats_ + at, 1);
    }
  }

  // Rows that are gathered have just been written, and are in some cache.
  void fetch_rows(Range band, Range runs, const Block& during) {
    if (job_.x.offsets != nullptr) return;
    const int64_t size = core::size_of(job_.x.dtype);
    const int64_t ticks = during.groups() * length(during.runs) * tiles_of(blocking_.band_rows);
    const int64_t row = job_.x.stride * size;
    if (const int64_t line = job_.x_depth_stride * size; line != 0) {
      ahead_[1] = {job_.x.data + band.begin * row + runs.begin * kRun * line, length(runs) * kRun,
                   length(band) * size, line, ticks};
    } else {
      ahead_[1] = {job_.x.data + band.begin * row + runs.begin * kRun * size, length(band),
                   core::min(length(runs) * kRun, weight_.depth) * size, row, ticks};
    }
  }

  const ProductJob& job_;
  const WeightMatrix& weight_;
  const ProductTask& task_;
  Unit unit_;
  Blocking blocking_;
  WorkspaceLayout layout_;
  float* workspace_;
  RunStep* steps_;
  int64_t bands_;
  int64_t level_floats_;
  Cells cells_{};
  GroupScales scales_[kMostBlockColumns / kGroupColumns];
  Prefetcher ahead_[2];  // of the weights, and of x or the scales
};

}  // namespace plait::cpu::PLAIT_ISA
