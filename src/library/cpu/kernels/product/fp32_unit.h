// The arithmetic that every level has: fp32 multiply-adds, for any types.
//
// A unit tells the loops in blocks.h how its operands are laid out, and multiplies them:
//
//   kValuesPerWord, kDecoded   what a word of x is, and the format into which weights are decoded
//   kInspectsWeights           whether `decode` must see even weights that have that format
//   kRows, kFewRows            the tallest tile, and how many rows are few
//   direct_tile(weight, task)  a tile that reads the weight's own format, if that pays
//   pack, decode               each returns false if the unit could get the values' product wrong
//   multiply                   the tile for decoded weights
#pragma once

#include <tuple>

#include "cpu/kernels/product/pack_rows.h"
#include "cpu/kernels/product/runs.h"

namespace plait::cpu::PLAIT_ISA {

struct TileKind {
  void (*multiply)(const TileWork& work) = nullptr;
  int64_t most_rows = 0;
  bool packs_weights = false;  // by itself
};

// Some runs of one group, from packed cells into decoded ones. Those may be the same.
struct DecodeWork {
  const std::byte* from;
  int64_t from_stride;
  std::byte* to;
  int64_t runs, columns;
  const float* scales;  // null, unless each run has its own
  Prefetcher& ahead;    // ticks at each run
};

// Calls decode(from, to, run, column) for each vector of columns of each run.
template <class From, class To>
PLAIT_INLINE void for_each_vector_of(const DecodeWork& work, const auto& decode) {
  const std::byte* from = work.from;
  std::byte* to = work.to;
  for (int64_t run = 0; run < work.runs; ++run) {
    work.ahead.tick();
    for (int64_t column = 0; column < work.columns; column += kLanes)
      decode(from + From::offset_of(column), to + To::offset_of(column), run, column);
    from += work.from_stride;
    to += kGroupColumns * To::kRunWords * 4;
  }
}

PLAIT_INLINE void store_words(std::byte* line, int word, Vec words) {
  std::memcpy(line + word * kLineBytes, &words, sizeof words);
}

// Calls visit(step, factors) for one vector of columns of a run.
template <class Cell>
PLAIT_INLINE void for_each_step_of(const std::byte* words, const auto& visit) {
  PLAIT_UNROLL
  for (int word = 0; word < Cell::kRunWords; ++word) {
    const auto decoded = Cell::decode(words + word * kLineBytes);
    PLAIT_UNROLL
    for (int j = 0; j < Cell::kStepsPerWord; ++j)
      visit(word * Cell::kStepsPerWord + j, Cell::factors(decoded, j));
  }
}

struct Fp32Unit {
  static constexpr int kValuesPerWord = 1;
  static constexpr WeightFormat kDecoded = WeightFormat::kFp32;
  static constexpr bool kInspectsWeights = false;
  static constexpr int64_t kRows = kTallTile;
  static constexpr int64_t kFewRows = 36;

  static TileKind direct_tile(const WeightMatrix& weight, const ProductTask& task) {
    const int64_t rows = length(task.rows);
    TileKind kind;
    with_format(weight.format, [&]<WeightFormat kFormat>() {
      using enum WeightFormat;
      // Where decoding costs next to nothing, several tall tiles may each do it.
      constexpr bool kIsCheap = kFormat == kFp32 || kFormat == kBf16;
      constexpr int kMost = kIsCheap ? kTallTile : kShortTile;
      if (rows <= kShortTile && has_whole_strips(weight, task.runs)) {
        kind = {multiply_runs_along_k<PackedCell<kFormat>>, kShortTile, true};
      } else if (weight.layout != WeightLayout::kAlongN) {
        if (rows <= (kIsCheap ? kFewRows : kMost))
          kind = {multiply_runs<PackedCell<kFormat>, kMost>, kMost};
      } else if constexpr (kFormat <= kBf16) {
        kind = tile_along_n<StoredCell<std::tuple_element_t<static_cast<size_t>(kFormat), Types>>>(
            weight, rows);
      }
    });
    return kind;
  }

  static bool pack(const ProductJob& job, Range rows, Range runs, float* to) {
    core::with_type(job.x.dtype, [&]<class T>() { pack_rows<T>(job, rows, runs, to); });
    return true;
  }

  static bool decode(WeightFormat format, const DecodeWork& work) {
    with_format(format, [&]<WeightFormat kFormat>() {
      for_each_vector_of<PackedCell<kFormat>, PackedCell<kDecoded>>(
          work, [](const std::byte* from, std::byte* to, int64_t, int64_t) PLAIT_INLINE_LAMBDA {
            for_each_step_of<PackedCell<kFormat>>(
                from,
                [&](int step, Vec factors) PLAIT_INLINE_LAMBDA { store_words(to, step, factors); });
          });
    });
    return true;
  }

  static void multiply(const TileWork& work) {
    work.sums_quads ? multiply_runs<PackedCell<kDecoded, 1, true>, kRows>(work)
                    : multiply_runs<PackedCell<kDecoded, 1, false>, kRows>(work);
  }

 private:
  using Types = std::tuple<float, core::Half, core::BFloat16>;

  // A narrow weight of fp32 is as good as packed.
  template <class Cell>
  static TileKind tile_along_n(const WeightMatrix& weight, int64_t rows) {
    constexpr bool kIsFp32 = std::is_same_v<Cell, StoredCell<float>>;
    constexpr int kMost = kIsFp32 ? kTallTile : kShortTile;
    const int64_t most_rows = kIsFp32 && weight.line_stride <= 2 * kLineBytes ? 128 : kShortTile;
    if (rows > most_rows || weight.depth % kOctet != 0 || weight.depth == 0 ||
        weight.columns % kLanes != 0)
      return {};
    return {multiply_runs<Cell, kMost>, kMost};
  }
};

}  // namespace plait::cpu::PLAIT_ISA
