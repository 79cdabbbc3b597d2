// Reads rows of memory across, so that row i goes to lane i of each vector.
#pragma once

#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// Calls visit(j, vector) for each 32-bit word j in the first `bytes` of the rows that row(lane)
// points to. Zeros pad the last words, up to a multiple of kTransposedWords.
PLAIT_INLINE void for_each_word_across(const auto& row, int64_t bytes, const auto& visit) {
  constexpr int64_t kPiece = 4 * kTransposedWords;
  const std::byte* rows[kLanes];
  PLAIT_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = reinterpret_cast<const std::byte*>(row(i));
  int64_t done = 0;
  const auto numbered = [&](int j, Vec words) PLAIT_INLINE_LAMBDA { visit(done / 4 + j, words); };
  for (; done + kPiece <= bytes; done += kPiece)
    for_each_transposed([&](int i) PLAIT_INLINE_LAMBDA { return rows[i] + done; }, numbered);
  if (done == bytes) return;
  alignas(Vec) std::byte padded[kLanes][kPiece] = {};
  for (int i = 0; i < kLanes; ++i) std::memcpy(padded[i], rows[i] + done, bytes - done);
  for_each_transposed([&](int i) PLAIT_INLINE_LAMBDA { return padded[i]; }, numbered);
}

// The same for each of `count` values, which it widens.
template <class T>
PLAIT_INLINE void for_each_value_across(const auto& row, int64_t count, const auto& visit) {
  for_each_word_across(row, count * sizeof(T), [&](int64_t j, Vec words) PLAIT_INLINE_LAMBDA {
    if constexpr (sizeof(T) == 4) {
      visit(j, words);
    } else {
      const Pair two = widen_even_odd(words, T{});
      visit(2 * j, two.low);
      visit(2 * j + 1, two.high);
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
