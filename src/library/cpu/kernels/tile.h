// The register tile, on which every matrix product but the projection is built: `matmul` and
// `linear`, both halves of attention, and the projection's gradients.
//
// Each lane holds the sum for another column of the result, so a sum's bits do not depend on the
// width of a vector or the shape of the tile.
#pragma once

#include <utility>

#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// How many vectors of sums the registers hold beside a step's operands.
inline constexpr int kSumRegisters = kTileTokens * kTileRows;
// The height of a tile that is a pair of vectors wide.
inline constexpr int kTallTile = kSumRegisters / 2;

// kHeight rows by kWidth vectors of columns. With two values in a word, the operands are pairs of
// bf16, and a step has the bits of two multiply-adds, the high half first.
template <int kHeight, int kWidth, int kValuesPerWord = 1>
class RegisterTile {
 public:
  PLAIT_INLINE RegisterTile() {
    for_each([](int, int, Vec& sum) PLAIT_INLINE_LAMBDA { sum = Vec{}; });
  }

  // One step along K: adds factor_of(row) times column_of(vector) to each sum. A first step
  // replaces the sums, which differs from adding to zero only in the sign of a zero.
  PLAIT_INLINE void add(const auto& factor_of, const auto& column_of, bool is_first = false) {
    Vec columns[kWidth];
    PLAIT_UNROLL
    for (int v = 0; v < kWidth; ++v) columns[v] = column_of(v);
    PLAIT_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const Vec factor = splat(factor_of(r));
      PLAIT_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        if constexpr (kValuesPerWord == 2) {
          if (is_first) sums_[r][v] = Vec{};
          accumulate_pairs(sums_[r][v], factor, columns[v]);
        } else if (is_first) {
          sums_[r][v] = factor * columns[v];
          keep_in_register(sums_[r][v]);
        } else if constexpr (kWidth == 1 && kLanes == 16) {
          sums_[r][v] = fma(factor, columns[v], sums_[r][v]);  // which can do the broadcast too
        } else {
          accumulate(sums_[r][v], factor, columns[v]);
        }
      }
    }
  }

  // Calls visit(row, vector, sum) for each sum.
  PLAIT_INLINE void for_each(const auto& visit) {
    PLAIT_UNROLL
    for (int k = 0; k < kHeight * kWidth; ++k)
      visit(k / kWidth, k % kWidth, sums_[k / kWidth][k % kWidth]);
  }

  [[nodiscard]] PLAIT_INLINE Vec at(int row, int vector) const { return sums_[row][vector]; }

 private:
  Vec sums_[kHeight][kWidth];
};

// Calls body<kHeight>() for the `height`, from 1 to kMost, that is known only at run time.
template <int kMost>
PLAIT_INLINE void with_height(int64_t height, const auto& body) {
  [&]<int... kBelow>(std::integer_sequence<int, kBelow...>) PLAIT_INLINE_LAMBDA {
    (void)((height == kBelow + 1 && (body.template operator()<kBelow + 1>(), true)) || ...);
  }(std::make_integer_sequence<int, kMost>{});
}

}  // namespace plait::cpu::PLAIT_ISA
