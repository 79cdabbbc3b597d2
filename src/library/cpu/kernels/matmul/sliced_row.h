// GEMV with K in slices, for a b that is stored along K. It reads each line of b once, from end to
// end, where a product for each slice would jump through memory.
#pragma once

#include "cpu/kernels/matmul/row.h"

namespace plait::cpu::PLAIT_ISA {

template <class T>
class SlicedGemv {
 public:
  static void run(const MatmulJob& job, Range columns, int64_t slices, float* workspace) {
    const SlicedGemv gemv(job, slices, workspace);
    for (int64_t column = columns.begin; column < columns.end; column += kLanes)
      gemv.multiply(core::up_to(column, kLanes, columns.end));
  }

 private:
  static constexpr int64_t kDepth = Fp32Microkernel::kDepth;
  static constexpr int64_t kPiece = TransposedLoader<T>::kPiece;
  static constexpr int64_t kLine = 64 / sizeof(T);

  struct Chunk {
    int64_t slice;
    Range k;
    float* factors;
  };

  SlicedGemv(const MatmulJob& job, int64_t slices, float* workspace)
      : job_(job), slices_(slices), depth_(job.depth / slices), factors_(workspace) {
    std::memset(factors_, 0, slices * (depth_ + kSpareSliceFloats) * sizeof(float));
    for (Chunk chunk = first_of(0); chunk.slice < slices; chunk = after(chunk))
      pack_rows<Fp32Microkernel>(Submatrix<T>(job.a, {0, 1}, chunk.k), chunk.factors);
  }

  [[nodiscard]] PLAIT_INLINE Chunk first_of(int64_t slice) const {
    return {slice, core::up_to(slice * depth_, kDepth, (slice + 1) * depth_),
            factors_ + core::min(slice, slices_ - 1) * (depth_ + kSpareSliceFloats)};
  }
  [[nodiscard]] PLAIT_INLINE Chunk after(const Chunk& chunk) const {
    const int64_t end = (chunk.slice + 1) * depth_;
    if (chunk.k.end == end) return first_of(chunk.slice + 1);
    return {chunk.slice, core::up_to(chunk.k.end, kDepth, end), chunk.factors + kDepth};
  }

  // One vector of columns. Two chunks take turns, as each multiply-add waits for the one before it.
  [[gnu::noinline]] void multiply(Range columns) const {
    const Submatrix<T> b(job_.b, columns, {0, job_.depth});
    Vec totals[core::kMostSlices];
    std::fill_n(totals, slices_, Vec{});
    for (Chunk first = first_of(0); first.slice < slices_;) {
      const Chunk two[] = {first, after(first)};
      first = after(two[1]);
      const TransposedLoader<T> lines(b.data + two[0].k.begin, b.stride, b.lines);
      const int64_t apart = length(two[0].k);
      const int64_t common = core::min(apart, length(two[1].k)) / kPiece * kPiece;
      // What comes next: more of these lines, or else the start of the next vector's.
      const int64_t ahead =
          (first.slice < slices_ ? first.k.begin : kLanes * b.stride) - two[0].k.begin;
      Vec sums[2] = {};
      for (int64_t k = 0; k < common; k += kPiece) {
        for (int64_t next = core::round_up(2 * k, kLine); next < 2 * (k + kPiece); next += kLine)
          lines.prefetch_line(ahead + next);
        lines.template read<1>(k, ProductAdder(sums[0], two[0].factors + k));
        lines.template read<1>(apart + k, ProductAdder(sums[1], two[1].factors + k));
      }
      for (int64_t next = 2 * common; next < 2 * kDepth && first.k.begin + next < job_.depth;
           next += kLine)
        lines.prefetch_line(ahead + next);
      PLAIT_UNROLL
      for (int c = 0; c < 2; ++c) {
        if (common < length(two[c].k)) {
          TransposedLoader<T>(b.data + two[c].k.begin + common, b.stride, b.lines)
              .template read_all<1>(length(two[c].k) - common,
                                    ProductAdder(sums[c], two[c].factors + common));
        }
        totals[two[c].slice] += sums[c];
      }
    }
    for (int64_t count = slices_ / 2; count > 0; count /= 2) {
      for (int64_t k = 0; k < count; ++k) totals[k] = totals[2 * k] + totals[2 * k + 1];
    }
    std::memcpy(job_.out.at<float>(0) + columns.begin, totals, b.lines * sizeof(float));
  }

  const MatmulJob& job_;
  int64_t slices_;
  int64_t depth_;  // of a slice
  float* factors_;
};

}  // namespace plait::cpu::PLAIT_ISA
