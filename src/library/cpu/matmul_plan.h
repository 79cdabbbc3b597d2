// The heuristics that cut a matmul up for the threads. None of them can change a result.
#pragma once

#include <algorithm>
#include <tuple>

#include "core/executor.h"
#include "cpu/matmul_job.h"

namespace plait::cpu {

// More rows pack b less often, but their sums must stay in cache from chunk to chunk.
inline constexpr int64_t kBlockRows = 1056;
inline constexpr int64_t kMostBlockRows = 4 * kBlockRows;

// Every chunk of a split has sums of its own. Where they need more room, the chunks take turns.
inline constexpr int64_t kMostSplitFloats = 4 << 20;

inline bool can_split(int64_t rows, int64_t columns) {
  return rows * core::round_up(columns, kPanelUnit) <= kMostSplitFloats / 2;
}

inline int64_t widest_block(int64_t rows, const MatmulKernels& kernel) {
  return rows == 1 && kernel.has_row_kernel ? kMostRowColumns : kMostBlockColumns;
}

struct MatmulPlan {
  int64_t row_blocks;
  int64_t block_columns;
  int64_t column_blocks;
  int64_t shares;  // of the chunks
  int64_t workers;
};

// One row reads b once however it is cut. What counts is that the workers get equal parts, in long
// runs of memory. Returns the shares of K; the columns are cut for the rest of the workers.
inline int64_t shares_for_one_row(const MatmulJob& job, int64_t columns, int64_t chunk,
                                  int64_t workers) {
  using core::divide_up;
  const int64_t chunks = divide_up(job.depth, chunk);
  const auto cost = [&](int64_t shares) {
    const int64_t depth = divide_up(chunks, shares) * chunk;
    const int64_t width = core::round_up(divide_up(columns, workers / shares), kPanelUnit);
    const int64_t run = job.b.is_along_k          ? depth
                        : job.b.panel_stride != 0 ? depth * kPanelUnit
                                                  : width;
    constexpr double kValuesToStartARun = 128;
    return static_cast<double>(depth * width) * (1 + kValuesToStartARun / static_cast<double>(run));
  };
  int64_t best = 1;
  double least = cost(1);
  for (int64_t shares = 2; shares <= core::min(chunks, workers); ++shares) {
    if (const double own = cost(shares); own < least)
      std::tie(best, least) = std::pair(shares, own);
  }
  return best;
}

inline MatmulPlan plan_matmul(const MatmulJob& job, int64_t rows, int64_t columns,
                              const MatmulKernels& kernel, const core::Context& context) {
  using core::divide_up;
  using core::knob_or;
  using core::Plan;
  const Plan& plan = context.plan;
  // Handing work to a thread costs about as much as this many multiply-adds. Reading b costs as
  // much as a few rows do.
  constexpr double kWorkPerWorker = 1 << 17;
  const double work = static_cast<double>(rows + 6) * static_cast<double>(columns * job.depth);
  const auto wanted =
      work < 3 * kWorkPerWorker
          ? 1
          : static_cast<int64_t>(std::clamp(work / kWorkPerWorker, 1.0, double{PLAIT_MAX_THREADS}));
  const int64_t workers = core::min(knob_or(plan.workers, wanted), context.executor.threads());

  const int64_t chunks = divide_up(job.depth, kernel.chunk);
  const int64_t padded = core::round_up(columns, kPanelUnit);
  const int64_t widest = widest_block(rows, kernel);
  int64_t down = divide_up(
      rows, std::clamp(knob_or(plan.block_rows, kBlockRows), kernel.tile_rows, kMostBlockRows));
  int64_t across = divide_up(
      columns, core::min(core::round_up(knob_or(plan.block_columns, widest), kPanelUnit), widest));
  // Threads that wrote parts of the same rows would share the cache lines where those meet.
  if (job.depth <= kMostShallowDepth && plan.block_rows == 0 &&
      rows >= 4 * kernel.tile_rows * workers)
    down = core::round_up(down, workers);
  // Cutting the result up makes each part read an operand again. Cutting K costs only its sums.
  const bool is_small = rows * padded <= 16 * (rows + padded) + 4096;
  const bool is_gemv = rows == 1 && kernel.has_row_kernel;
  int64_t shares =
      knob_or(plan.split_k, is_gemv    ? shares_for_one_row(job, columns, kernel.chunk, workers)
                            : is_small ? divide_up(workers, down * across)
                                       : 1);
  shares = can_split(rows, columns) ? core::min(shares, chunks) : 1;

  const auto is_uneven = [&] {
    const int64_t tasks = down * across * shares;
    // A last round in which a few workers are idle costs less than cutting further.
    const bool is_nearly_full = is_gemv && tasks <= workers && tasks + shares > workers;
    return tasks % workers != 0 && tasks < 6 * workers && !is_nearly_full;
  };
  while (is_uneven()) {
    const bool has_rows = rows / (down + 1) >= kernel.tile_rows;
    const bool has_columns = across < padded / kPanelUnit;
    if (!has_rows && !has_columns) break;
    ++(has_rows && (!has_columns || rows / down > columns / across) ? down : across);
  }
  const int64_t block_columns = divide_up(padded / kPanelUnit, across) * kPanelUnit;
  context.record(&Plan::block_rows, divide_up(rows, down));
  context.record(&Plan::block_columns, block_columns);
  context.record(&Plan::split_k, shares);
  context.record(&Plan::workers, workers);
  return {down, block_columns, across, shares, workers};
}

}  // namespace plait::cpu
