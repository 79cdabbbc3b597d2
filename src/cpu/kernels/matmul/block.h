// One block of a matmul. Some chunks of its columns of b are packed to stay in the second-level
// cache, and a's rows pass through the first, a tile's worth at a time.
#pragma once

#include "cpu/kernels/matmul/row.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kMostPanels = kMostBlockColumns / kPairLanes;
inline constexpr int64_t kMatmulScratch = kMostPanels * kPanelWords + kMostPackedRows * kRowWords;

// Adding +0 in place of a bias hides how many zeros padded K.
inline void write_results(const MatmulJob& job, int64_t row, Range columns, const float* totals) {
  const float* const bias = job.bias == nullptr ? nullptr : job.bias + columns.begin;
  core::with_type(job.out.dtype, [&]<class T>() {
    T* const to = job.out.at<T>(row) + columns.begin;
    for_each_pair({0, length(columns)}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
      access.write(to + column, Whole{}.read(totals + column) +
                                    (bias == nullptr ? Pair{} : access.read(bias + column)));
    });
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
  for (int64_t r = 0; r < length(rows) && is_last; ++r) {
    write_results(job, rows.begin + r, columns, sums.data + r * sums.row_stride);
  }
}

template <class T>
class BlockProduct {
 public:
  using Engine = EngineOf<T>;
  static constexpr int64_t kDepth = kChunkWords * Engine::kPerWord;

  BlockProduct(const MatmulJob& job, const Block& block, const Sums& sums, float* scratch)
      : job_(job),
        block_(block),
        sums_(sums),
        panels_(scratch),
        rows_(scratch + kMostPanels * kPanelWords),
        across_(core::divide_up(length(block.columns), kPairLanes)),
        is_three_(Engine::kRowsOfThree > 0 && core::divide_up(length(block.columns), kLanes) == 3),
        height_(is_three_ ? Engine::kRowsOfThree : Engine::kRows),
        band_(job.a.is_along_k ? height_ : kMostPackedRows),
        // Many rows against few columns are bound by reading a, which goes best in long runs.
        group_(length(block.rows) > kMostPackedRows ? kMostPanels / across_ : 1) {
    // With so few columns, packing would be a large part of the work, and fp32 can do without.
    const bool is_narrow = std::is_same_v<T, float> && length(block.columns) <= 32 &&
                           job.depth % Engine::kStepWords == 0;
    is_a_in_place_ = is_narrow && job.a.is_along_k && Engine::kTakesAnyRowStride;
    is_b_in_place_ = is_narrow && !job.b.is_along_k && length(block.columns) % kLanes == 0 &&
                     job.b.stride <= 64 && group_ == 1;
  }

  void run() {
    [[maybe_unused]] const Engine engine;
    for (int64_t first = block_.chunks.begin; first < block_.chunks.end; first += group_) {
      run_group(core::up_to(first, group_, block_.chunks.end));
    }
  }

 private:
  [[nodiscard]] Range k_of(Range chunks) const {
    return {chunks.begin * kDepth, core::smaller(chunks.end * kDepth, job_.depth)};
  }
  [[nodiscard]] Patch<T> a_patch(Range rows, int64_t chunk) const {
    return {job_.a, rows, k_of({chunk, chunk + 1})};
  }
  [[nodiscard]] Patch<T> b_patch(Range columns, Range chunks) const {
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
      return panels_ + (chunk - chunks.begin) * across_ * kPanelWords;
    };
    for (int64_t chunk = chunks.begin; chunk < chunks.end && !is_b_in_place_; ++chunk) {
      pack_columns<Engine>(b_patch(block_.columns, {chunk, chunk + 1}), panels_of(chunk));
    }
    const Range later = core::up_to(chunks.end, group_, block_.chunks.end);
    next_b_ =
        length(later) == 0 || is_b_in_place_
            ? Upcoming()
            : Upcoming(b_patch(block_.columns, later), tiles_of(block_.rows) * length(chunks));
    for (Range band = band_at(block_.rows.begin); length(band) > 0; band = band_at(band.end)) {
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        const int64_t tiles = tiles_of(band);
        if (is_a_in_place_ && group_ == 1) {
          // The hardware follows a few rows by itself.
        } else if (chunk + 1 < chunks.end) {
          next_a_ = {a_patch(band, chunk + 1), tiles};
        } else if (band.end < block_.rows.end) {
          next_a_ = {a_patch(band_at(band.end), chunks.begin), tiles};
        } else if (length(later) > 0) {
          next_a_ = {a_patch(band_at(block_.rows.begin), later.begin), tiles};
        }
        run_band(band, chunk, panels_of(chunk));
      }
      if (keeps_totals() && length(later) == 0) {
        add_chunks(job_, band, block_.columns, {sums_of(band, 0), sums_.row_stride, 0}, 1, true);
      }
    }
  }

  void run_band(Range band, int64_t chunk, const float* panels) {
    const Patch<T> a = a_patch(band, chunk);
    const Patch<T> b = b_patch(block_.columns, {chunk, chunk + 1});
    if (!is_a_in_place_) pack_rows<Engine>(a, rows_);
    Tile tile = {.row_stride = is_a_in_place_ ? a.stride : kRowWords,
                 .word_stride = is_b_in_place_ ? b.stride : kPairLanes,
                 .panel_stride = is_b_in_place_ ? kPairLanes : kPanelWords,
                 .words = words_of<Engine>(a.depth),
                 .sums_stride = sums_.row_stride,
                 .adds = keeps_totals() && chunk > block_.chunks.begin};
    const float* const rows = is_a_in_place_ ? reinterpret_cast<const float*>(a.data) : rows_;
    if (is_b_in_place_) panels = reinterpret_cast<const float*>(b.data);
    const int64_t width = is_three_ ? 3 * kLanes : kPairLanes;
    for (int64_t row = 0; row < a.lines; row += height_) {
      for (int64_t column = 0; column < b.lines; column += width) {
        errands_.count = 0;
        next_a_.deal(errands_);
        next_b_.deal(errands_);
        tile.rows = rows + row * tile.row_stride;
        tile.panel = panels + column / kPairLanes * tile.panel_stride;
        tile.sums = sums_of(band, chunk) + row * sums_.row_stride + column;
        Engine::multiply(tile, core::smaller(height_, a.lines - row),
                         core::smaller(width, b.lines - column), errands_);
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
  bool is_a_in_place_, is_b_in_place_;
  Errands errands_;
  Upcoming next_a_, next_b_;
};

template <class T>
void multiply(const MatmulJob& job, const Block& block, const Sums& sums, float* scratch) {
  if constexpr (EngineOf<T>::kHasRowKernel) {
    if (length(block.rows) == 1) {
      RowProduct<T>(job, block, sums, scratch).run();
      if (sums.chunk_stride == 0) write_results(job, block.rows.begin, block.columns, sums.data);
      return;
    }
  }
  BlockProduct<T>(job, block, sums, scratch).run();
}

template <class T>
inline constexpr MatmulKernels kMatmulOf = {
    BlockProduct<T>::kDepth,    EngineOf<T>::kRows, kMatmulScratch,
    EngineOf<T>::kHasRowKernel, multiply<T>,        add_chunks};

}  // namespace plait::cpu::PLAIT_ISA
