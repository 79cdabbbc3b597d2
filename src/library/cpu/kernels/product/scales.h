// The scales of a quantised weight, packed so that a vector's lanes are columns.
#pragma once

#include "cpu/kernels/product/formats.h"
#include "cpu/kernels/product/tree.h"
#include "cpu/kernels/transpose.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kScaleWordBytes = 4 * kGroupColumns;

// All the stored scales of the group at `column`.
[[gnu::noinline]] inline void pack_scales(const WeightMatrix& weight, int64_t column,
                                          std::byte* to) {
  const Scales& scales = weight.scales;
  const int64_t bytes = scales.row_bytes();
  const auto scales_of = [&](int64_t within) PLAIT_INLINE_LAMBDA {
    const int64_t own = core::min(column + within, weight.columns - 1) + scales.skipped_columns;
    return scales.data +
           (scales.block_columns == 1 ? own : own / scales.block_columns) * scales.stride;
  };
  if (const std::byte* const shared = scales_of(0); shared == scales_of(kGroupColumns - 1)) {
    for (int64_t at = 0; at < bytes; at += 4, to += kScaleWordBytes) {
      uint32_t word = 0;
      at + 4 <= bytes ? std::memcpy(&word, shared + at, 4)
                      : std::memcpy(&word, shared + at, bytes - at);
      const Words copies = Words{} + word;
      PLAIT_UNROLL
      for (int64_t k = 0; k < kScaleWordBytes; k += sizeof copies)
        std::memcpy(to + k, &copies, sizeof copies);
    }
    return;
  }
  for (int64_t first = 0; first < kGroupColumns; first += kLanes) {
    for_each_word_across(
        [&](int lane) PLAIT_INLINE_LAMBDA { return scales_of(first + lane); }, bytes,
        [&](int64_t word, Vec words) PLAIT_INLINE_LAMBDA {
          if (4 * word < bytes)
            std::memcpy(to + word * kScaleWordBytes + 4 * first, &words, sizeof words);
        });
  }
}

// One group's packed scales.
struct GroupScales {
  const std::byte* data = nullptr;
  bool is_e8m0 = false;

  [[nodiscard]] PLAIT_INLINE const std::byte* words_of(int64_t block) const {
    return data + (is_e8m0 ? block >> 2 : block) * kScaleWordBytes;
  }

  // Of the vector of columns from `column` on.
  [[nodiscard]] PLAIT_INLINE Vec at(int64_t block, int64_t column) const {
    const Vec words = load_words(words_of(block) + 4 * column);
    return is_e8m0 ? decode_e8m0(words, block & 3) : words;
  }

  // Writes kGroupColumns floats for each run. Those that no step uses are left as they were.
  void widen(const RunStep* steps, int64_t runs, float* to) const {
    const GroupScales scales = *this;  // in registers
    for (const RunStep* step = steps; step != steps + runs; ++step, to += kGroupColumns) {
      if (step->level != step->slice_level && !step->ends_share) continue;
      // For all the compiler knows, the stores might change it.
      const int64_t block = step->block;
      PLAIT_UNROLL
      for (int column = 0; column < kGroupColumns; column += kLanes)
        store_one(to + column, scales.at(block, column));
      __builtin_prefetch(scales.words_of(block) + 2048 + (block & 1) * kLineBytes);
    }
  }
};

// Those of the group at `column`. Unless the weight's are packed, it packs them into `room`.
PLAIT_INLINE GroupScales scales_of_group(const WeightMatrix& weight, int64_t column,
                                         std::byte* room) {
  const Scales& scales = weight.scales;
  if (scales.data == nullptr) return {};
  if (scales.is_packed)
    return {scales.data + column / kGroupColumns * scales.stride, scales.is_e8m0};
  pack_scales(weight, column, room);
  return {room, scales.is_e8m0};
}

}  // namespace plait::cpu::PLAIT_ISA
