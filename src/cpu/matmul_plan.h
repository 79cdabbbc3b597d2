// The heuristics that cut a matmul up for the threads. None of them can change a result.
#pragma once

#include <algorithm>

#include "cpu/matmul_job.h"

namespace plait::cpu {

// Every chunk of a split has sums of its own. Where they need more room, the chunks take turns.
inline constexpr int64_t kMostSplitFloats = 4 << 20;

struct MatmulPlan {
  int64_t row_blocks;
  int64_t block_columns;
  int64_t column_blocks;
  int64_t shares;  // of the chunks
  int64_t workers;
};

inline MatmulPlan plan_matmul(const MatmulJob& job, int64_t rows, int64_t columns, int64_t split_k,
                              const MatmulKernels& kernel, int64_t threads) {
  using core::divide_up;
  // Handing work to a thread costs about as much as this many multiply-adds. Reading b costs as
  // much as a few rows do.
  constexpr double kWorkPerWorker = 1 << 18;
  const double work = static_cast<double>(rows + 6) * static_cast<double>(columns * job.depth);
  const auto workers =
      static_cast<int64_t>(std::clamp(work / kWorkPerWorker, 1.0, static_cast<double>(threads)));

  const int64_t chunks = divide_up(job.depth, kernel.chunk);
  const int64_t padded = core::round_up(columns, kPanelUnit);
  const int64_t widest = rows == 1 && kernel.has_row_kernel ? kMostRowColumns : kMostBlockColumns;
  int64_t down = divide_up(rows, kMostBlockRows);
  int64_t across = divide_up(columns, widest);
  // Cutting the result up makes each part read an operand again. Cutting K costs only its sums.
  const bool is_small = rows * padded <= 16 * (rows + padded) + 4096;
  int64_t shares = split_k > 0 ? split_k : is_small ? divide_up(workers, down * across) : 1;
  shares = 2 * rows * padded > kMostSplitFloats ? 1 : core::smaller(shares, chunks);

  const auto is_uneven = [&] {
    const int64_t tasks = down * across * shares;
    return tasks % workers != 0 && tasks < 6 * workers;
  };
  while (is_uneven()) {
    const bool has_rows = rows / (down + 1) >= kernel.tile_rows;
    const bool has_columns = across < padded / kPanelUnit;
    if (!has_rows && !has_columns) break;
    ++(has_rows && (!has_columns || rows / down > columns / across) ? down : across);
  }
  return {down, divide_up(padded / kPanelUnit, across) * kPanelUnit, across, shares, workers};
}

}  // namespace plait::cpu
