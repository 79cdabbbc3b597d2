// Packs stored weights into cells: all of them for `prepare_linear`, or else a block at a time.
// Packing moves whole words, so it is the same for every format.
#pragma once

#include "cpu/kernels/product/prefetch.h"
#include "cpu/kernels/transpose.h"

namespace plait::cpu::PLAIT_ISA {

// A strip is whole runs, and whole cache lines of each column.
PLAIT_INLINE constexpr int64_t strip_runs(WeightFormat format) {
  return core::divide_up(kLineBytes, run_bytes(format));
}

// `column_at(lane)` points to a column's strip.
template <WeightFormat kFormat>
PLAIT_INLINE void pack_strip(const auto& column_at, std::byte* to) {
  constexpr int kRunWords = PackedCell<kFormat>::kRunWords;
  constexpr int kWords = strip_runs(kFormat) * kRunWords;
  PLAIT_UNROLL
  for (int first = 0; first < kWords; first += kTransposedWords) {
    for_each_transposed(
        [&](int i) PLAIT_INLINE_LAMBDA { return column_at(i) + 4 * first; },
        [&](int j, Vec words) PLAIT_INLINE_LAMBDA {
          const int word = first + j;
          std::memcpy(to + word / kRunWords * cell_bytes(kFormat) + word % kRunWords * kLineBytes,
                      &words, sizeof words);
        });
  }
}

// The same for whole vectors of columns, which lie a stride apart.
template <WeightFormat kFormat>
PLAIT_INLINE void pack_strip(const std::byte* first, int64_t stride, std::byte* to) {
  const std::byte* fourths[kLanes / 4];  // few enough pointers to stay in registers
  PLAIT_UNROLL
  for (int k = 0; k < kLanes / 4; ++k) advance(fourths[k] = first, 4 * k * stride);
  pack_strip<kFormat>([&](int i) PLAIT_INLINE_LAMBDA { return fourths[i / 4] + i % 4 * stride; },
                      to);
}

// A strip that passes the end of K or of `runs`. Zeros pad the last run.
template <WeightFormat kFormat>
[[gnu::noinline]] void pack_last_strip(const auto& column_at, int64_t values, std::byte* to) {
  constexpr int64_t kRunBytes = run_bytes(kFormat);
  constexpr int64_t kPanelBytes = kRunBytes / 4 * kLineBytes;
  alignas(Vec) std::byte padded[kLanes][strip_runs(kFormat) * kRunBytes] = {};
  for (int i = 0; i < kLanes && values > 0; ++i)
    std::memcpy(padded[i], column_at(i), values * kRunBytes / kRun);
  alignas(Vec) std::byte cells[strip_runs(kFormat)][cell_bytes(kFormat)];
  pack_strip<kFormat>([&](int i) PLAIT_INLINE_LAMBDA { return padded[i]; }, cells[0]);
  for (int64_t run = 0; run < runs_of(values); ++run, to += cell_bytes(kFormat)) {
    for (int64_t at = 0; at < kPanelBytes; at += kLineBytes)
      std::memcpy(to + at, cells[run] + at, sizeof(Vec));
  }
}

// Some runs of the group at `column`, of a weight along K. The last column fills a vector's spare
// lanes, and vectors beyond it are left as they were. It ticks for each strip of each vector.
template <WeightFormat kFormat>
[[gnu::noinline]] void pack_along_k(const WeightMatrix& weight, int64_t column, Range runs,
                                    std::byte* cells, Prefetcher& prefetcher) {
  constexpr int64_t kStripRuns = strip_runs(kFormat);
  const int64_t stride = weight.line_stride;
  const int64_t depth = core::min(runs.end * kRun, weight.depth);
  const int64_t columns = core::min(weight.columns - column, kGroupColumns);
  Prefetcher ahead = prefetcher;  // in registers
  for (int64_t first = 0; first < columns; first += kLanes) {
    const std::byte* from = weight.cell(column, runs.begin) + first * stride;
    std::byte* to = cells + PackedCell<kFormat>::offset_of(first);
    const int64_t last = columns - first - 1;
    const auto clamped = [&](int i)
                             PLAIT_INLINE_LAMBDA { return from + core::min(i, last) * stride; };
    int64_t run = runs.begin;
    for (; (run + kStripRuns) * kRun <= depth; run += kStripRuns) {
      ahead.tick();
      if (last >= kLanes - 1) [[likely]] {
        pack_strip<kFormat>(from, stride, to);
      } else {
        pack_strip<kFormat>(clamped, to);
      }
      from += kStripRuns * weight.run_stride;
      to += kStripRuns * cell_bytes(kFormat);
    }
    if (run < runs.end) pack_last_strip<kFormat>(clamped, depth - run * kRun, to);
  }
  prefetcher = ahead;
}

// A block of a weight along N, widened to fp32 or in pairs of bf16. The cells of one group are
// `group_stride` bytes from the next one's. It reads a few lines at a time, from end to end.
template <class T, int kValuesPerWord>
[[gnu::noinline]] void pack_along_n(const WeightMatrix& weight, Range columns, Range runs,
                                    std::byte* cells, int64_t group_stride) {
  constexpr int kRunWords = kRun / kValuesPerWord;
  constexpr int kLines = 8;
  const int64_t stride = weight.line_stride;
  for (int64_t k = 0; k < length(runs) * kRun; k += kLines) {
    const int64_t lines = weight.depth - runs.begin * kRun - k;
    for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
      const std::byte* const from = weight.cell(column, runs.begin) + k * stride +
                                    column % kGroupColumns * int64_t{sizeof(T)};
      std::byte* const to = cells + (column - columns.begin) / kGroupColumns * group_stride +
                            k / kRun * kGroupColumns * kRunWords * 4 +
                            offset_in_cell(column % kGroupColumns, kRunWords) +
                            k % kRun / kValuesPerWord * kLineBytes;
      const auto copy = [&](const auto& read) PLAIT_INLINE_LAMBDA {
        PLAIT_UNROLL
        for (int j = 0; j < kLines; j += kValuesPerWord) {
          Vec words = read(j, reinterpret_cast<const T*>(from + j * stride));
          if constexpr (kValuesPerWord == 2)
            words =
                as_pairs(words, read(j + 1, reinterpret_cast<const T*>(from + (j + 1) * stride)));
          std::memcpy(to + j / kValuesPerWord * kLineBytes, &words, sizeof words);
        }
      };
      const int64_t count = core::min(columns.end - column, kLanes);
      if (lines >= kLines && count == kLanes) [[likely]] {
        copy([](int /*j*/, const T* line) PLAIT_INLINE_LAMBDA { return load(line); });
      } else {
        copy([&](int j, const T* line)
                 PLAIT_INLINE_LAMBDA { return j < lines ? load_first(line, count) : Vec{}; });
      }
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
