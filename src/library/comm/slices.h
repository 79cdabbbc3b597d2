// Cuts a long matmul into slices of columns, so that a death or an interruption is seen in time.
#pragma once

#include <algorithm>

#include "comm/group.h"
#include "core/executor.h"
#include "cpu/product_job.h"

namespace plait::comm {

// Calls multiply(slice) for slices that cover `columns`, of a product of `rows` by `depth`.
template <class Multiply>
void for_each_slice(Group& group, int64_t rows, int64_t depth, core::Range columns,
                    const core::Executor& executor, const Multiply& multiply) {
  // A tenth of a second's multiply-adds. Reading b costs as much as a few rows do, and writing the
  // result as much as a short sum.
  constexpr int64_t kWorkPerThread = int64_t{1} << 32;
  const int64_t work_per_column = (rows + 16) * std::max<int64_t>(depth, 1024);
  const int64_t width =
      core::round_up(core::divide_up(kWorkPerThread, work_per_column), cpu::kBlockColumns) *
      executor.threads();
  const int64_t slices = core::divide_up(length(columns), width);
  for (int64_t index = 0; index < slices; ++index) {
    const core::Range share = core::share_of(length(columns), slices, index, cpu::kGroupColumns);
    multiply(core::Range{columns.begin + share.begin, columns.begin + share.end});
    group.poll();
  }
}

}  // namespace plait::comm
