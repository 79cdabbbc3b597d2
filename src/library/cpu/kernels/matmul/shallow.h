// GEMM with a short K, as in a low-rank adapter. Writing the result is most of the work, so each
// tile goes from its registers straight to `out`.
#pragma once

#include "cpu/kernels/matmul/microkernels.h"

namespace plait::cpu::PLAIT_ISA {

static_assert(kMostShallowDepth <= Fp32Microkernel::kDepth &&
              kMostPackedRows % Fp32Microkernel::kRows == 0);

// At most a tile's rows, across all the panels.
template <class Out>
[[gnu::noinline]] void multiply_shallow_rows(const float* rows, int64_t height, const float* panels,
                                             int64_t depth, const float* bias, Out* out,
                                             int64_t stride, int64_t width) {
  constexpr int kRows = Fp32Microkernel::kRows;
  for_each_pair({0, width}, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    Vec low[kRows];
    Vec high[kRows];
    PLAIT_UNROLL
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = Vec{};
    for (int64_t k = 0; k < depth; k += 2) {
      PLAIT_UNROLL
      for (int turn = 0; turn < 2; ++turn) {
        const Pair values = FullAccess{}.read(panels + (k + odd_first(turn)) * kPairLanes);
        PLAIT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec factor = splat(rows[r * kRowWords + k + odd_first(turn)]);
          accumulate(low[r], factor, values.low);
          accumulate(high[r], factor, values.high);
        }
      }
    }
    const Pair offset = bias == nullptr ? Pair{} : access.read(bias + column);
    PLAIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r < height) access.write(out + r * stride + column, Pair{low[r], high[r]} + offset);
    }
    panels += kPanelWords<Fp32Microkernel>;
  });
}

template <class T>
void multiply_shallow(const MatmulJob& job, const Block& block, float* panels, float* rows) {
  constexpr int kRows = Fp32Microkernel::kRows;
  SmallestMagnitude unused;
  pack_columns<Fp32Microkernel>(Submatrix<T>(job.b, block.columns, {0, job.depth}), panels, unused);
  const float* const bias = job.bias == nullptr ? nullptr : job.bias + block.columns.begin;
  const int64_t most = job.a.is_along_k ? 2 * kRows : kMostPackedRows;
  for (int64_t first = block.rows.begin; first < block.rows.end; first += most) {
    const Range band = core::up_to(first, most, block.rows.end);
    pack_rows<Fp32Microkernel>(Submatrix<T>(job.a, band, {0, job.depth}), rows);
    core::with_type(job.out.dtype, [&]<class Out>() {
      for (int64_t row = 0; row < length(band); row += kRows) {
        multiply_shallow_rows(rows + row * kRowWords, length(band) - row, panels, job.depth, bias,
                              job.out.at<Out>(first + row) + block.columns.begin,
                              job.out.token_stride, length(block.columns));
      }
    });
  }
}

}  // namespace plait::cpu::PLAIT_ISA
