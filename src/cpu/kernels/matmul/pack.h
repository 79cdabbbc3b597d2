// Lays one chunk of each operand out for the tiles, as words. Zeros pad K to whole steps of a tile.
#pragma once

#include "cpu/kernels/copy.h"
#include "cpu/kernels/matmul/words.h"

namespace plait::cpu::PLAIT_ISA {

// a's rows are a cache line further apart than they are long, so that they fall into different sets.
inline constexpr int64_t kRowWords = kChunkWords + 16;
// A panel is a pair of vectors of b's columns for each word, and the same skew.
inline constexpr int64_t kPanelWords = kChunkWords * kPairLanes + 16;

template <class Engine>
PLAIT_INLINE int64_t words_of(int64_t depth) {
  return core::round_up(core::divide_up(depth, Engine::kPerWord), Engine::kStepWords);
}

template <class Engine, class T>
[[gnu::noinline]] void pack_columns(const Patch<T>& b, float* panels) {
  const auto place = [=](int64_t vector, int64_t word) PLAIT_INLINE_LAMBDA {
    return panels + vector / 2 * kPanelWords + word * kPairLanes + vector % 2 * kLanes;
  };
  for_each_run<Engine::kPerWord, 4>(
      b, 2, [=](int64_t vector, int64_t first, const auto& read) PLAIT_INLINE_LAMBDA {
        float* const to = place(vector, first);
        read([=](int j, Vec words) PLAIT_INLINE_LAMBDA { store_one(to + j * kPairLanes, words); });
      });
  for (int64_t word = core::divide_up(b.depth, Engine::kPerWord); word < words_of<Engine>(b.depth);
       ++word) {
    for (int64_t v = 0; v * kLanes < b.lines; ++v) store_one(place(v, word), Vec{});
  }
}

// `rows` has room for whole vectors' worth of 16-bit lines.
template <class Engine, class T>
[[gnu::noinline]] void pack_rows(const Patch<T>& a, float* rows) {
  using Element = std::conditional_t<Engine::kPerWord == 1, float, T>;
  const auto row = [=](int64_t line) { return reinterpret_cast<Element*>(rows + line * kRowWords); };
  if (a.is_along_k) {
    for (int64_t line = 0; line < a.lines; ++line) {
      if constexpr (Engine::kPerWord == 1) {
        convert(a.data + line * a.stride, row(line), a.depth);
      } else {
        std::memcpy(row(line), a.data + line * a.stride, a.depth * sizeof(T));
      }
    }
  } else {
    constexpr int64_t kPiece = sizeof(Vec) / sizeof(T);
    for (int64_t k = 0; k < a.depth; k += kLanes) {
      for (int64_t line = 0; line < a.lines; line += kPiece) {
        for_each_across<1>(a.data + k * a.stride + line, a.stride, a.depth - k, a.lines - line,
                           [&](int j, Vec values)
                               PLAIT_INLINE_LAMBDA { store_one(row(line + j) + k, values); });
      }
    }
  }
  const int64_t padding = words_of<Engine>(a.depth) * Engine::kPerWord - a.depth;
  for (int64_t line = 0; line < a.lines && padding > 0; ++line) {
    std::memset(row(line) + a.depth, 0, padding * sizeof(Element));
  }
}

}  // namespace plait::cpu::PLAIT_ISA
