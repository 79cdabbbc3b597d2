// One block of a matmul. Some chunks of its columns of b are packed to stay in the second-level cache,
// and a's rows pass through the first, a tile's worth at a time.
#pragma once

#include "cpu/kernels/matmul/engines.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kMostPanels = kMostBlockColumns / kPairLanes;
// A transposed a is packed this many rows at a time, so as to use its cache lines whole.
inline constexpr int64_t kMostPackedRows = 96;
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
        band_(job.a.is_along_k ? Engine::kRows : kMostPackedRows),
        // Many rows against few columns are bound by reading a, which goes best in long runs.
        group_(length(block.rows) > kMostPackedRows ? kMostPanels / across_ : 1) {}

  void run() {
    if constexpr (Engine::kHasRowKernel) {
      if (length(block_.rows) == 1) return run_row();
    }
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
  [[nodiscard]] Range band_at(int64_t row) const { return core::up_to(row, band_, block_.rows.end); }
  [[nodiscard]] int64_t tiles_of(Range rows) const {
    return core::divide_up(length(rows), Engine::kRows) * across_;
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
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      pack_columns<Engine>(b_patch(block_.columns, {chunk, chunk + 1}), panels_of(chunk));
    }
    const Range later = core::up_to(chunks.end, group_, block_.chunks.end);
    next_b_ = length(later) == 0 ? Upcoming()
                                 : Upcoming(b_patch(block_.columns, later),
                                            tiles_of(block_.rows) * length(chunks));
    for (Range band = band_at(block_.rows.begin); length(band) > 0; band = band_at(band.end)) {
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        const int64_t tiles = tiles_of(band);
        if (chunk + 1 < chunks.end) {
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
    pack_rows<Engine>(a, rows_);
    float* const sums = sums_of(band, chunk);
    for (int64_t row = 0; row < a.lines; row += Engine::kRows) {
      for (int64_t panel = 0; panel < across_; ++panel) {
        Errands errands;
        next_a_.deal(errands);
        next_b_.deal(errands);
        Engine::multiply({rows_ + row * kRowWords, panels + panel * kPanelWords,
                          words_of<Engine>(a.depth), sums + row * sums_.row_stride + panel * kPairLanes,
                          sums_.row_stride, keeps_totals() && chunk > block_.chunks.begin},
                         core::smaller(Engine::kRows, a.lines - row),
                         length(block_.columns) - panel * kPairLanes, errands);
      }
    }
  }

  // One row uses each value of b once, so b goes straight from memory into the sums.
  void run_row() {
    // Along K, a few lines at a time run through all the chunks, so that each is one long read.
    const int64_t width = job_.b.is_along_k ? 3 * kLanes : kMostRowColumns;
    for (int64_t first = block_.columns.begin; first < block_.columns.end; first += width) {
      const Range columns = core::up_to(first, width, block_.columns.end);
      for (int64_t chunk = block_.chunks.begin; chunk < block_.chunks.end; ++chunk) {
        row_chunk(columns, chunk, sums_of(block_.rows, chunk) + (first - block_.columns.begin));
      }
    }
    if (keeps_totals()) write_results(job_, block_.rows.begin, block_.columns, sums_.data);
  }

  [[gnu::noinline]] void row_chunk(Range columns, int64_t chunk, float* to) {
    const Patch<T> a = a_patch(block_.rows, chunk);
    // A last run's padding meets these words, which must not be NaN.
    if (a.depth < kDepth) std::memset(rows_, 0, kRowWords * sizeof(float));
    pack_rows<Engine>(a, rows_);
    const float* const factors = rows_;
    Vec* const sums = reinterpret_cast<Vec*>(panels_);
    const int64_t vectors = core::divide_up(length(columns), kLanes);
    for (int64_t v = 0; v < vectors; ++v) sums[v] = Vec{};
    for_each_run<Engine::kPerWord, 8 / Engine::kPerWord>(
        b_patch(columns, {chunk, chunk + 1}), vectors,
        [=](int64_t v, int64_t first, const auto& read) PLAIT_INLINE_LAMBDA {
          Vec sum = sums[v];
          read([&](int j, Vec words)
                   PLAIT_INLINE_LAMBDA { Engine::add_products(sum, splat(factors[first + j]), words); });
          sums[v] = sum;
        });
    const bool adds = keeps_totals() && chunk > block_.chunks.begin;
    for (int64_t v = 0; v < vectors; ++v) {
      store_one(to + v * kLanes, adds ? load(to + v * kLanes) + sums[v] : sums[v]);
    }
  }

  const MatmulJob& job_;
  const Block& block_;
  const Sums& sums_;
  float* panels_;
  float* rows_;
  int64_t across_;  // panels
  int64_t band_;    // rows that are packed at once
  int64_t group_;   // chunks of b that are packed at once
  Upcoming next_a_, next_b_;
};

template <class T>
void multiply(const MatmulJob& job, const Block& block, const Sums& sums, float* scratch) {
  BlockProduct<T>(job, block, sums, scratch).run();
}

template <class T>
inline constexpr MatmulKernels kMatmulOf = {BlockProduct<T>::kDepth, EngineOf<T>::kRows,
                                            kMatmulScratch, EngineOf<T>::kHasRowKernel,
                                            multiply<T>, add_chunks};

}  // namespace plait::cpu::PLAIT_ISA
