// Finishes a matmul whose K was shared out.
#pragma once

#include "cuda/kernels/matmul/job.h"

namespace plait::cuda {

template <int kBatch>  // loads in flight
__global__ void add_chunks_kernel(const __grid_constant__ MatmulJob job) {
  const int64_t entries = job.a.lines * job.padded_columns();
  const int chunks = static_cast<int>(job.chunks());
  for_each_item(entries, [&](int64_t item) {
    const int64_t row = item / job.padded_columns();
    const int64_t column = item - row * job.padded_columns();
    if (column >= job.b.lines) return;
    await_earlier_kernels();
    float total = 0;
    for (int first = 0; first < chunks; first += kBatch) {
      float sums[kBatch];
      PLAIT_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        sums[k] = first + k < chunks ? job.partial[(first + k) * entries + item] : 0;
      }
      PLAIT_UNROLL
      for (const float sum : sums) total += sum;
    }
    put_result(job, row, column, total);
  });
}

}  // namespace plait::cuda
