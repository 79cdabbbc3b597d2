// One block of a GEMM. Some chunks of its columns of b are packed to stay in the second-level
// cache, and a's rows pass through the first, a tile's worth at a time.
#pragma once

#include "cpu/kernels/matmul/row.h"
#include "cpu/kernels/matmul/shallow.h"
#include "cpu/kernels/matmul/sliced_row.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kMostRowsOnPanels = 48;
// Room for the widest block's panels, with a chunk of fp32 words or two chunks of bf16 pairs.
inline constexpr int64_t kPanelsFloats =
    kMostBlockColumns / kPairLanes * (kChunkWords * kPairLanes + 32);
inline constexpr int64_t kMatmulWorkspace = kPanelsFloats + kMostPackedRows * kRowWords;

// Adds the bias, rounds and stores. Without a bias it adds +0, which turns a sum of -0 into +0, so
// that the sign does not depend on how many zeros padded K.
inline void epilogue(const MatmulJob& job, Range rows, Range columns, const Sums& sums) {
  const float* const bias = job.bias == nullptr ? nullptr : job.bias + columns.begin;
  core::with_type(job.out.dtype, [&]<class T>() {
    T* to = job.out.at<T>(rows.begin) + columns.begin;
    const float* totals = sums.data;
    for (int64_t r = 0; r < length(rows);
         ++r, to += job.out.token_stride, totals += sums.row_stride) {
      for_each_pair({0, length(columns)}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
        access.write(to + column, FullAccess{}.read(totals + column) +
                                      (bias == nullptr ? Pair{} : access.read(bias + column)));
      });
    }
  });
}

inline void add_chunks(const MatmulJob& job, Range rows, Range columns, const Sums& sums,
                       int64_t chunks, bool is_last) {
  for (int64_t chunk = 1; chunk < chunks; ++chunk) {
    for (int64_t r = 0; r < length(rows); ++r) {
      float* const totals = sums.data + r * sums.row_stride;
      const float* const more = totals + chunk * sums.chunk_stride;
      for (int64_t column = 0; column < length(columns); column += kLanes) {
        store_one(totals + column, load(totals + column) + load(more + column));
      }
    }
  }
  if (is_last) epilogue(job, rows, columns, sums);
}

template <class T, class Microkernel>
class GemmBlock {
 public:
  static constexpr int64_t kDepth = Microkernel::kDepth;
  static constexpr int64_t kPanel = kPanelWords<Microkernel>;

  GemmBlock(const MatmulJob& job, const Block& block, const Sums& sums, float* workspace)
      : job_(job),
        block_(block),
        sums_(sums),
        panels_(workspace),
        rows_(workspace + kPanelsFloats),
        across_(core::divide_up(length(block.columns), kPairLanes)),
        is_three_(Microkernel::kRowsOfThree > 0 && job.b.panel_stride == 0 &&
                  core::divide_up(length(block.columns), kLanes) == 3),
        height_(is_three_ ? Microkernel::kRowsOfThree : Microkernel::kRows),
        band_(job.a.is_along_k ? height_ : kMostPackedRows),
        // Many rows against few columns are bound by reading a, which goes best in long runs.
        group_(length(block.rows) > kMostPackedRows ? kPanelsFloats / kPanel / across_ : 1) {
    // With so few columns, packing would be a large part of the work, and fp32 can do without.
    const bool is_narrow = std::is_same_v<T, float> && length(block.columns) <= 32 &&
                           job.depth % Microkernel::kStepWords == 0;
    is_a_in_place_ = is_narrow && job.a.is_along_k && Microkernel::kTakesAnyRowStride;
    is_b_in_place_ = is_narrow && !job.b.is_along_k && length(block.columns) % kLanes == 0 &&
                     job.b.stride <= 64 && group_ == 1 && job.b.panel_stride == 0;
    // Prepared panels need no packing. With many rows, though, it is cheaper to widen them once.
    reads_panels_ = Microkernel::kPerWord == 1 && job.b.panel_stride != 0 &&
                    length(block.rows) <= kMostRowsOnPanels &&
                    length(block.columns) % kPairLanes == 0 &&
                    job.depth % Microkernel::kStepWords == 0;
  }

  // Gives up, and returns false, on operands that are too small for the microkernel.
  bool run() {
    [[maybe_unused]] const Microkernel microkernel;
    for (int64_t first = block_.chunks.begin; first < block_.chunks.end; first += group_) {
      run_group(core::up_to(first, group_, block_.chunks.end));
      if (Microkernel::kGuardsSubnormals && !smallest_a_.is_safe_with(smallest_b_)) return false;
    }
    return true;
  }

 private:
  [[nodiscard]] Range k_of(Range chunks) const {
    return {chunks.begin * kDepth, core::min(chunks.end * kDepth, job_.depth)};
  }
  [[nodiscard]] Submatrix<T> part_of_a(Range rows, int64_t chunk) const {
    return {job_.a, rows, k_of({chunk, chunk + 1})};
  }
  [[nodiscard]] Submatrix<T> part_of_b(Range columns, Range chunks) const {
    return {job_.b, columns, k_of(chunks)};
  }
  [[nodiscard]] Range band_at(int64_t row) const {
    return core::up_to(row, band_, block_.rows.end);
  }
  [[nodiscard]] int64_t tiles_of(Range rows) const {
    return core::divide_up(length(rows), height_) * (is_three_ ? 1 : across_);
  }
  [[nodiscard]] bool keeps_totals() const { return sums_.chunk_stride == 0; }

  // With one group, a band is finished before the next begins, and can have the same memory.
  [[nodiscard]] float* sums_of(Range band, int64_t chunk) const {
    const bool is_reused = keeps_totals() && length(block_.chunks) <= group_;
    return sums_.data + (is_reused ? 0 : band.begin - block_.rows.begin) * sums_.row_stride +
           (chunk - block_.chunks.begin) * sums_.chunk_stride;
  }

  void run_group(Range chunks) {
    const auto panels_of = [&](int64_t chunk) {
      return panels_ + (chunk - chunks.begin) * across_ * kPanel;
    };
    for (int64_t chunk = chunks.begin; chunk < chunks.end && !is_b_in_place_ && !reads_panels_;
         ++chunk) {
      pack_columns<Microkernel>(part_of_b(block_.columns, {chunk, chunk + 1}), panels_of(chunk),
                                smallest_b_);
    }
    const Range later = core::up_to(chunks.end, group_, block_.chunks.end);
    next_b_ = length(later) == 0 || is_b_in_place_
                  ? PanelPrefetcher()
                  : PanelPrefetcher(part_of_b(block_.columns, later),
                                    tiles_of(block_.rows) * length(chunks));
    for (Range band = band_at(block_.rows.begin); length(band) > 0; band = band_at(band.end)) {
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        const int64_t tiles = tiles_of(band);
        if (is_a_in_place_ && group_ == 1) {
          // The hardware follows a few rows by itself.
        } else if (chunk + 1 < chunks.end) {
          next_a_ = {part_of_a(band, chunk + 1), tiles};
        } else if (band.end < block_.rows.end) {
          next_a_ = {part_of_a(band_at(band.end), chunks.begin), tiles};
        } else if (length(later) > 0) {
          next_a_ = {part_of_a(band_at(block_.rows.begin), later.begin), tiles};
        }
        run_band(band, chunk, panels_of(chunk));
      }
      if (keeps_totals() && length(later) == 0) {
        add_chunks(job_, band, block_.columns, {sums_of(band, 0), sums_.row_stride, 0}, 1, true);
      }
    }
  }

  void run_band(Range band, int64_t chunk, const float* panels) {
    const Submatrix<T> a = part_of_a(band, chunk);
    const Submatrix<T> b = part_of_b(block_.columns, {chunk, chunk + 1});
    if (!is_a_in_place_) pack_rows<Microkernel>(a, rows_);
    Tile tile = {.row_stride = is_a_in_place_ ? a.stride : kRowWords,
                 .word_stride = is_b_in_place_ || reads_panels_ ? b.stride : kPairLanes,
                 .panel_stride = is_b_in_place_ ? kPairLanes : kPanel,
                 .words = words_of<Microkernel>(a.depth),
                 .sums_stride = sums_.row_stride,
                 .adds = keeps_totals() && chunk > block_.chunks.begin};
    if constexpr (Microkernel::kGuardsSubnormals)
      watch_rows(rows_, a.lines, tile.words, smallest_a_);
    const float* const rows = is_a_in_place_ ? reinterpret_cast<const float*>(a.data) : rows_;
    if (is_b_in_place_) panels = reinterpret_cast<const float*>(b.data);
    const int64_t width = is_three_ ? 3 * kLanes : kPairLanes;
    for (int64_t row = 0; row < a.lines; row += height_) {
      for (int64_t column = 0; column < b.lines; column += width) {
        prefetches_.count = 0;
        next_a_.add_share_to(prefetches_);
        next_b_.add_share_to(prefetches_);
        tile.rows = rows + row * tile.row_stride;
        tile.sums = sums_of(band, chunk) + row * sums_.row_stride + column;
        const int64_t height = core::min(height_, a.lines - row);
        if (!reads_panels_) {
          tile.panel = panels + column / kPairLanes * tile.panel_stride;
          Microkernel::multiply(tile, height, core::min(width, b.lines - column), prefetches_);
        } else if constexpr (Microkernel::kPerWord == 1) {
          tile.panel = b.data + b.offset_of(column);
          Microkernel::template multiply_in_place<T>(tile, height, prefetches_);
        }
      }
    }
  }

  const MatmulJob& job_;
  const Block& block_;
  const Sums& sums_;
  float* panels_;
  float* rows_;
  int64_t across_;  // panels
  bool is_three_;   // vectors wide
  int64_t height_;  // of a tile
  int64_t band_;    // rows that are packed at once
  int64_t group_;   // chunks of b that are packed at once
  bool is_a_in_place_, is_b_in_place_, reads_panels_;
  PrefetchList prefetches_;
  PanelPrefetcher next_a_, next_b_;
  SmallestMagnitude smallest_a_, smallest_b_;
};

template <class T>
void multiply(const MatmulJob& job, const Block& block, const Sums& sums, float* workspace) {
  if constexpr (MicrokernelOf<T>::kHasRowKernel) {
    if (length(block.rows) == 1) {
      GemvBlock<T>(job, block, sums, workspace).run();
      if (sums.chunk_stride == 0) epilogue(job, block.rows, block.columns, sums);
      return;
    }
    if (job.depth <= kMostShallowDepth && sums.chunk_stride == 0)
      return multiply_shallow<T>(job, block, workspace, workspace + kPanelsFloats);
  }
  if (GemmBlock<T, MicrokernelOf<T>>(job, block, sums, workspace).run()) return;
  if constexpr (MicrokernelOf<T>::kGuardsSubnormals)
    GemmBlock<T, Fp32Microkernel>(job, block, sums, workspace).run();
}

template <class T>
inline constexpr MatmulKernels kMatmulOf = [] {
  MatmulKernels kernels = {MicrokernelOf<T>::kDepth,
                           MicrokernelOf<T>::kRows,
                           kMatmulWorkspace,
                           MicrokernelOf<T>::kHasRowKernel,
                           multiply<T>,
                           add_chunks,
                           nullptr};
  if constexpr (MicrokernelOf<T>::kHasRowKernel) kernels.multiply_sliced_row = SlicedGemv<T>::run;
  return kernels;
}();

}  // namespace plait::cpu::PLAIT_ISA
