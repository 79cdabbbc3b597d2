// Shares products out among the threads. `matmul` and `linear` both end here.
#pragma once

#include <span>

#include "core/executor.h"
#include "cpu/product_job.h"

namespace plait::cpu {

// Runs them all in one fork-join. A job whose epilogue has a gate follows the job that writes that
// gate, which has the same rows and columns; each task then does its share of both.
void multiply(std::span<const ProductJob> jobs, const core::Context& context);

// For a caller that shares the work out itself: one task, on this thread.
int64_t product_workspace_floats(const WeightMatrix& weight, int64_t task_rows);
void multiply_task(const ProductJob& job, const ProductTask& task, float* workspace);

// Some columns of a weight's product, from the start of a group.
WeightMatrix columns_of(WeightMatrix weight, Range columns);

// Whether the threads may share out a product's slices of K, each with sums of its own.
inline bool can_split_k(int64_t rows, int64_t columns) {
  constexpr int64_t kMostSplitFloats = 4 << 20;
  return rows * core::round_up(columns, kGroupColumns) <= kMostSplitFloats / kSlices;
}

// The product of x [..., K] by a weight, into out [..., N]. Each may have any layout.
void multiply_views(const core::View& x, const WeightMatrix& weight, const core::View& bias,
                    const core::View& out, const core::Context& context);

}  // namespace plait::cpu
