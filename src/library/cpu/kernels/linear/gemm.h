// A product with many rows. A block of weights is decoded into panels that stay in the second-level
// cache, and the packed rows pass by it, a tile at a time.
#pragma once

#include "cpu/kernels/linear/gemv.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int kLinearTileRows = kTileTokens * kTileRows / 2;
inline constexpr int64_t kBlockPanels = kLinearBlockColumns / kPairLanes;
inline constexpr int64_t kBlockWords = 512;

// A slice is summed at the depth of its number's set bits, and finished halves are added downwards.
inline constexpr int kSliceDepth = 4;

// What a block of K has of one slice.
struct SlicePart {
  Range runs;
  int depth;
  bool is_first;
  int merges;  // of finished sums, each into the one a depth lower
};

PLAIT_INLINE void for_each_slice_part(const LinearJob& job, Range runs, const auto& visit) {
  const int first_slice = runs.begin == 0 ? 0 : job.slice_of_run[runs.begin];
  for (unsigned slice = first_slice; slice < static_cast<unsigned>(job.slices.count); ++slice) {
    const Range own = {job.slices.first_runs[slice], job.slices.first_runs[slice + 1]};
    if (own.begin >= runs.end && runs.end < job.runs) break;
    visit(SlicePart{{std::max(own.begin, runs.begin), core::min(own.end, runs.end)},
                    std::popcount(slice),
                    own.begin >= runs.begin,
                    own.end <= runs.end ? std::countr_one(slice) : 0});
  }
}

// Some runs of one tile of rows, by one panel.
struct RunsOfTile {
  const float* rows;
  const Pair* panel;
  const Pair* scales;
  int64_t runs;
  Pair* totals;
  bool starts_slice;
  int merges;       // of finished slices, into those that lie a tile lower each
  int64_t fetches;  // in each run
};

template <int kPerWord, int kHeight = kLinearTileRows>
[[gnu::noinline]] void add_runs(const RunsOfTile& tile, int64_t height, WeightPrefetcher& next) {
  using F = Format<WeightFormat::kBf16, kPerWord>;
  constexpr int kWordsAhead = 12;
  if constexpr (kHeight > 1) {
    if (height < kHeight) return add_runs<kPerWord, kHeight - 1>(tile, height, next);
  }
  const float* rows = tile.rows;
  const Pair* panel = tile.panel;
  Pair* totals = tile.totals;
  static constexpr Pair kZeros[kHeight] = {};
  const Pair* so_far = tile.starts_slice ? kZeros : totals;
  for (const auto* line =
           reinterpret_cast<const std::byte*>(totals - tile.merges * kLinearTileRows);
       line < reinterpret_cast<const std::byte*>(totals + kHeight); line += 64) {
    __builtin_prefetch(line);
  }
  WeightPrefetcher ahead = next;
  for (int64_t run = 0; run < tile.runs; ++run) {
    for (int64_t k = tile.fetches; k > 0; --k) ahead.fetch<2>();
    Pair sums[kHeight] = {};
    const float* coming = rows + 2 * kHeight * F::kRunWords;
    for (const float* const end = rows + F::kRunWords; rows != end;
         advance(rows, 4), advance(panel, 4)) {
      PLAIT_UNROLL
      for (int word = 0; word < 4; ++word) {
        const Pair columns = panel[word];
        for (size_t line = 0; line < sizeof(Pair) && kHeight > 6; line += 64) {
          __builtin_prefetch(reinterpret_cast<const std::byte*>(panel + word + kWordsAhead) + line);
        }
        if (16 * word < 4 * kHeight) __builtin_prefetch(coming + 16 * word);
        PLAIT_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          const Vec factor = splat(rows[r * F::kRunWords + word]);
          F::add_products(sums[r].low, factor, columns.low);
          F::add_products(sums[r].high, factor, columns.high);
        }
      }
      coming += 4 * kHeight;
    }
    rows += (kHeight - 1) * F::kRunWords;
    const Pair scale = tile.scales[run];
    PLAIT_UNROLL
    for (int r = 0; r < kHeight; ++r) totals[r] = fma(sums[r], scale, so_far[r]);
    so_far = totals;
    advance(so_far, 0);  // or the compiler would try to hold the totals in registers too
    advance(totals, 0);
  }
  next = ahead;
  if (tile.runs == 0) std::memset(totals, 0, sizeof kZeros);
  for (int merge = 0; merge < tile.merges; ++merge, totals -= kLinearTileRows) {
    PLAIT_UNROLL
    for (int r = 0; r < kHeight; ++r)
      totals[r - kLinearTileRows] = totals[r - kLinearTileRows] + totals[r];
  }
}

template <class F>
class Gemm {
 public:
  static constexpr int64_t kBlockRuns = kBlockWords / F::kRunWords;

  static int64_t workspace_floats(int64_t rows) {
    const int64_t totals = core::round_up(rows, kLinearTileRows) * kSliceDepth;
    return kBlockPanels * (kPanelPairs + totals) * kPairLanes;
  }

  Gemm(const LinearJob& job, int64_t rows, float* workspace)
      : job_(job),
        rows_(rows),
        panels_(reinterpret_cast<Pair*>(workspace)),
        totals_(panels_ + kBlockPanels * kPanelPairs) {}

  bool run(Range columns) {
    const auto block_at = [&](int64_t column, int64_t run) {
      return std::pair(core::up_to(column, kBlockPanels * kPairLanes, columns.end),
                       core::up_to(run, kBlockRuns, job_.runs));
    };
    for (auto block = block_at(columns.begin, 0); length(block.first) > 0;) {
      const auto [some, runs] = block;
      block = runs.end < job_.runs ? block_at(some.begin, runs.end) : block_at(some.end, 0);
      if (!decode(some, runs)) return false;
      next_ = {job_.weight, block.first, block.second, F::kRunBytes};
      multiply(some, runs);
    }
    return true;
  }

 private:
  // A panel's words, and then its scales. The odd length keeps panels off each other's sets.
  static constexpr int64_t kPanelPairs = (kBlockWords + kBlockRuns + kSpareScales) | 1;

  [[nodiscard]] [[gnu::noinline]] bool decode(Range columns, Range runs) const {
    SmallestMagnitude smallest;
    for (int64_t vector = 0; vector * kLanes < length(columns); ++vector) {
      const int64_t column = columns.begin + vector * kLanes;
      Vec* to = reinterpret_cast<Vec*>(panels_ + vector / 2 * kPanelPairs) + vector % 2;
      read_scales(job_.weight, column, runs, to + 2 * kBlockWords, 2);
      const StripReader<F> reader(job_.weight, column);
      for (int64_t run = runs.begin; run < runs.end; run += F::kStripRuns) {
        Vec words[StripReader<F>::kWords];
        reader.read(run, words);
        PLAIT_UNROLL
        for (const Vec word : words) {
          if constexpr (F::kMayBeTiny) smallest.see(word);
          const auto decoded = F::decode(word);
          PLAIT_UNROLL
          for (int step = 0; step < F::kStepsPerWord; ++step, to += 2)
            *to = F::factors(decoded, step);
        }
      }
    }
    // The half of a last panel that has no columns must not hold subnormals, which are slow.
    if (const int64_t vectors = core::divide_up(length(columns), kLanes); vectors % 2 == 1) {
      Pair* const panel = panels_ + vectors / 2 * kPanelPairs;
      for (int64_t k = 0; k < kBlockWords + kBlockRuns; ++k) panel[k].high = Vec{};
    }
    return smallest.is_at_least(kLeastWeightExponent);
  }

  void multiply(Range columns, Range runs) {
    const int64_t panels = core::divide_up(length(columns), kPairLanes);
    const int64_t tiles = core::divide_up(rows_, kLinearTileRows);
    fetches_ = core::divide_up(next_.fetches<2>(), tiles * panels * length(runs));
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Range rows = core::up_to(tile * kLinearTileRows, kLinearTileRows, rows_);
      for (int64_t panel = 0; panel < panels; ++panel) {
        // With all of K in one block, a tile is finished before the next begins.
        const int64_t place = length(runs) == job_.runs ? 0 : tile * panels + panel;
        Pair* const totals = totals_ + place * kSliceDepth * kLinearTileRows;
        multiply_tile(rows, panels_ + panel * kPanelPairs, runs, totals);
        for (int64_t r = 0; r < length(rows) && runs.end == job_.runs; ++r) {
          store_results(job_, rows.begin + r, columns.begin + panel * kPairLanes, totals[r]);
        }
      }
    }
  }

  void multiply_tile(Range rows, const Pair* panel, Range runs, Pair* totals) {
    const int64_t height = length(rows);
    const float* const packed =
        job_.packed + rows.begin * padded_runs(job_.weight.depth) * F::kRunWords;
    for_each_slice_part(job_, runs, [&](const SlicePart& part) PLAIT_INLINE_LAMBDA {
      const int64_t first = part.runs.begin;
      add_runs<F::kPerWord>({.rows = packed + first * height * F::kRunWords,
                             .panel = panel + (first - runs.begin) * F::kRunWords,
                             .scales = panel + kBlockWords + first - runs.begin,
                             .runs = length(part.runs),
                             .totals = totals + part.depth * kLinearTileRows,
                             .starts_slice = part.is_first,
                             .merges = part.merges,
                             .fetches = fetches_},
                            height, next_);
    });
  }

  const LinearJob& job_;
  int64_t rows_;
  Pair* panels_;
  Pair* totals_;
  WeightPrefetcher next_;
  int64_t fetches_ = 0;
};

}  // namespace plait::cpu::PLAIT_ISA
