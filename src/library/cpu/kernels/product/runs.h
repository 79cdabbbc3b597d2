// Multiplies a few rows of x by one group of columns, run by run, in the register tile.
#pragma once

#include "cpu/kernels/product/pack_weights.h"
#include "cpu/kernels/product/tree.h"
#include "cpu/kernels/tile.h"

namespace plait::cpu::PLAIT_ISA {

// A tile goes through a run this many values at a time, and skips those that only pad it.
inline constexpr int kOctet = 8;

// So few rows find address registers for a stride, and so can read x where it lies.
inline constexpr bool kTakesAnyRowStride = kTallTile <= 6;
// The tallest tile that decodes a weight in registers, or is three vectors wide.
inline constexpr int kShortTile = 4;

alignas(Vec) inline constexpr float kZeros[kTallTile * kGroupColumns] = {};

struct TileWork {
  const float* x;
  int64_t x_stride, row_stride;  // from run to run, and from row to row
  const std::byte* cells;
  int64_t cell_stride, line_stride;
  const RunStep* steps;
  int64_t runs;
  int64_t last_octets;  // of the last run
  int64_t rows, columns;
  Totals totals;
  const float* scales;  // kGroupColumns for each run
  bool scales_each_run, sums_quads;
  Prefetcher* ahead;  // two, which tick at each run
};

template <class Cell, int kHeight, int kWidth>
class RunTile {
 public:
  [[gnu::noinline]] static void multiply(const TileWork& work, Range columns) {
    for_each_chain(work, columns, [&](int64_t run, int64_t column) PLAIT_INLINE_LAMBDA {
      return work.cells + run * work.cell_stride + Cell::offset_of(column);
    });
  }

  // The weight is stored along K, in whole strips and whole vectors of columns. Each vector's
  // strips are packed as they are needed, so that reading memory never stops for arithmetic.
  [[gnu::noinline]] static void multiply_along_k(const TileWork& work) {
    constexpr WeightFormat kFormat = Cell::kWeightFormat;
    alignas(Vec) std::byte strip[strip_runs(kFormat)][cell_bytes(kFormat)];
    for (int64_t first = 0; first < work.columns; first += kLanes) {
      const std::byte* const from = work.cells + first * work.line_stride;
      for_each_chain<false>(
          work, {first, first + kLanes}, [&](uint64_t run, int64_t) PLAIT_INLINE_LAMBDA {
            if (run % strip_runs(kFormat) == 0)
              pack_strip<kFormat>(from + run * work.cell_stride, work.line_stride, strip[0]);
            return strip[run % strip_runs(kFormat)];
          });
    }
  }

 private:
  using Tile = RegisterTile<kHeight, kWidth, Cell::kValuesPerWord>;
  static constexpr int kOctets = kRun / kOctet;
  static constexpr int kRunSteps = kRun / Cell::kValuesPerWord;
  // A small tile needs both of a run's sums at once, as each step waits for the one before it.
  static constexpr bool kHoldsBothSums = 2 * kHeight * kWidth <= kSumRegisters * 2 / 3;
  static constexpr int kBothSums = -1;
  // A short tile is bound by memory. A tall one outruns what the hardware brings from the
  // second-level cache. One row of bf16 on AVX2 is 7% faster if it stays behind the hardware's
  // prefetcher.
  static constexpr bool kIsShort = kHeight <= (Cell::kSumsQuads ? 2 : kShortTile);
  static constexpr int64_t kBytesAhead =
      kIsShort && (kHeight > 1 || kLanes != 8 || Cell::kIsLowered) ? 4096 : 1024;

  // The runs whose products go into one pair of sums, for one tile's columns.
  struct Chain {
    const TileWork& work;
    Range runs;
    int64_t column;
  };

  // words_of(run, column) finds a run's weights. With kStreams, those that follow are fetched.
  template <bool kStreams = Cell::kIsPacked>
  PLAIT_INLINE static void for_each_chain(const TileWork& work, Range columns,
                                          const auto& words_of) {
    for (Range runs = {0, 0}; runs.end < work.runs;) {
      const RunStep& first = work.steps[runs.end];
      runs = {runs.end, runs.end + (Cell::kSumsQuads ? first.left_in_quad : 1)};
      float* const totals = work.totals.at(first.level);
      const float* const so_far = first.starts_level ? kZeros : totals;
      const float* const scales = work.scales + runs.begin * kGroupColumns;
      for (int64_t column = columns.begin; column < columns.end; column += kWidth * kLanes) {
        Tile sums = sum_chain<kStreams>({work, runs, column}, words_of, column == columns.begin);
        if (!Cell::kSumsQuads && work.scales_each_run) {
          add_to_totals<true>(sums, scales + column, so_far + column, totals + column);
        } else {
          add_to_totals<false>(sums, nullptr, so_far + column, totals + column);
        }
      }
      if (const RunStep& last = work.steps[runs.end - 1]; last.ends_share || last.merges > 0)
        close_step(last, work.totals, kHeight, columns, scales);
    }
  }

  template <bool kStreams>
  PLAIT_INLINE static Tile sum_chain(const Chain& chain, const auto& words_of, bool ticks) {
    const std::byte* words = nullptr;
    const auto add = [&]<int kParity>(Tile& even, Tile& odd) PLAIT_INLINE_LAMBDA {
      int64_t run = chain.runs.begin;
      do {
        if (ticks && kParity != 1) {
          chain.work.ahead[0].tick();
          chain.work.ahead[1].tick();
        }
        words = words_of(run, chain.column);
        add_steps<kStreams, kParity>(chain.work, run, words, even, odd);
      } while (Cell::kSumsQuads && ++run < chain.runs.end);
    };
    Tile sums;
    if constexpr (Cell::kSumsQuads) {
      add.template operator()<kBothSums>(sums, sums);
    } else if constexpr (kHoldsBothSums) {
      Tile odd;
      add.template operator()<kBothSums>(sums, odd);
      sums.for_each([&](int r, int v, Vec& sum) PLAIT_INLINE_LAMBDA { sum += odd.at(r, v); });
    } else {
      Vec memory[kHeight * kWidth];
      Vec* even = memory;
      advance(even, 0);  // or the compiler would try to keep them in registers
      add.template operator()<0>(sums, sums);
      sums.for_each([&](int r, int v, Vec& sum)
                        PLAIT_INLINE_LAMBDA { even[r * kWidth + v] = std::exchange(sum, Vec{}); });
      advance(even, 0);
      add.template operator()<1>(sums, sums);
      sums.for_each([&](int r, int v, Vec& sum)
                        PLAIT_INLINE_LAMBDA { sum += even[r * kWidth + v]; });
    }
    if constexpr (Cell::kIsLowered) {
      Vec corrections[kWidth];
      for (int v = 0; v < kWidth; ++v)
        corrections[v] = Cell::correction(words + Cell::offset_of(v * kLanes));
      sums.for_each([&](int, int v, Vec& sum) PLAIT_INLINE_LAMBDA { sum *= corrections[v]; });
    }
    return sums;
  }

  // Takes one run's steps of one parity, or of both, in `even` and `odd`. It is unrolled whole, as
  // compilers move a full tile between registers at the end of a short loop.
  template <bool kStreams, int kParity>
  PLAIT_INLINE static void add_steps(const TileWork& work, int64_t run, const std::byte* words,
                                     Tile& even, Tile& odd) {
    constexpr int kOctetWords = Cell::kRunWords / kOctets;
    const int64_t octets = run + 1 < work.runs ? kOctets : work.last_octets;
    const int64_t stride = Cell::word_stride(work.line_stride);
    // In a wide weight along N, what comes next is further along the same lines.
    const int64_t ahead = stride <= 2 * kLineBytes ? kBytesAhead : 4 * kLineBytes;
    const float* rows[kHeight] = {work.x + run * work.x_stride};
    advance(rows[0], 0);  // or the compiler would try to keep x in registers, for the next columns
    advance(words, 0);
    PLAIT_UNROLL
    for (int r = 1; r < kHeight; ++r) {
      rows[r] = rows[r - 1] + (kTakesAnyRowStride ? work.row_stride : kRunSteps);
      if constexpr (kTakesAnyRowStride) advance(rows[r], 0);
    }
    PLAIT_UNROLL
    for (int word = 0; word < Cell::kRunWords; ++word, words += stride) {
      if (word > 0 && word % kOctetWords == 0 && octets == word / kOctetWords) [[unlikely]]
        break;
      if (!Cell::kIsPacked && word % 2 == 0) advance(words, 0);
      const bool is_own = kParity == kBothSums || word % 2 == kParity;
      if (Cell::kStepsPerWord == 1 && !is_own) continue;
      decltype(Cell::decode(nullptr)) decoded[kWidth];
      PLAIT_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        const std::byte* const from = words + Cell::offset_of(v * kLanes);
        decoded[v] = Cell::decode(from);
        if (kStreams && is_own && v * kLanes % kPanelColumns == 0)
          __builtin_prefetch(from + kBytesAhead);
        if (!Cell::kIsPacked && kHeight <= 2 && kWidth == 2 && v == 0) prefetch(from + ahead);
      }
      PLAIT_UNROLL
      for (int j = 0; j < Cell::kStepsPerWord; ++j) {
        const int step = word * Cell::kStepsPerWord + j;
        if (kParity != kBothSums && step % 2 != kParity) continue;
        // Unlike a multiply-add, a plain product is slow on a subnormal operand.
        const bool is_first = step < 2 && !Cell::kSumsQuads && !Cell::kIsLowered;
        (step % 2 == 0 ? even : odd)
            .add([&](int r) PLAIT_INLINE_LAMBDA { return rows[r][step]; },
                 [&](int v) PLAIT_INLINE_LAMBDA { return Cell::factors(decoded[v], j); }, is_first);
      }
    }
  }

  template <bool kIsScaled>
  PLAIT_INLINE static void add_to_totals(Tile& sums, const float* scales, const float* so_far,
                                         float* totals) {
    Vec factors[kWidth] = {};
    for (int v = 0; v < kWidth && kIsScaled; ++v) factors[v] = load(scales + v * kLanes);
    sums.for_each([&](int r, int v, Vec sum) PLAIT_INLINE_LAMBDA {
      const int at = r * kGroupColumns + v * kLanes;
      store_one(totals + at,
                kIsScaled ? fma(sum, factors[v], load(so_far + at)) : load(so_far + at) + sum);
    });
  }
};

// For up to kMostRows rows. Tiles are a pair of vectors wide, unless decoding FP8 needs the
// registers. Exactly three vectors go together, as a tile of one would be bound by its loads.
template <class Cell, int kMostRows>
void multiply_runs(const TileWork& work) {
  with_height<kMostRows>(work.rows, [&]<int kHeight>() PLAIT_INLINE_LAMBDA {
    constexpr bool kIsNarrow =
        Cell::kRunWords == 8 && !Cell::kIsLowered && 6 * kHeight > kSumRegisters;
    const int64_t padded = core::round_up(work.columns, kLanes);
    if constexpr (kLanes == 8 && kHeight <= kShortTile && Cell::kStepsPerWord == 1) {
      if (padded == 3 * kLanes) return RunTile<Cell, kHeight, 3>::multiply(work, {0, padded});
    }
    const int64_t in_pairs = kIsNarrow ? 0 : padded / kPairLanes * kPairLanes;
    if constexpr (!kIsNarrow) {
      if (in_pairs > 0) RunTile<Cell, kHeight, 2>::multiply(work, {0, in_pairs});
    }
    if (in_pairs < padded) RunTile<Cell, kHeight, 1>::multiply(work, {in_pairs, padded});
  });
}

// For up to kShortTile rows, and a weight that is stored along K.
template <class Cell>
void multiply_runs_along_k(const TileWork& work) {
  with_height<kShortTile>(work.rows, [&]<int kHeight>() PLAIT_INLINE_LAMBDA {
    RunTile<Cell, kHeight, 1>::multiply_along_k(work);
  });
}

// Whether that one can take the weight.
PLAIT_INLINE bool has_whole_strips(const WeightMatrix& weight, Range runs) {
  const int64_t strip = strip_runs(weight.format);
  return weight.layout == WeightLayout::kAlongK && weight.columns % kLanes == 0 &&
         runs.end * kRun <= weight.depth && length(runs) % strip == 0;
}

}  // namespace plait::cpu::PLAIT_ISA
