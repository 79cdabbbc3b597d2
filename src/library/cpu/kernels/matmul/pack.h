// Lays one chunk of each operand out for the tiles, as words. Zeros pad K to whole steps of a tile.
#pragma once

#include "cpu/kernels/copy.h"
#include "cpu/kernels/matmul/loaders.h"
#include "cpu/kernels/subnormals.h"

namespace plait::cpu::PLAIT_ISA {

// a's rows are a cache line further apart than they are long, so that they fall into different
// sets.
inline constexpr int64_t kRowWords = kChunkWords + 16;
// A panel is a pair of vectors of b's columns for each word, and the same skew.
template <class Microkernel>
inline constexpr int64_t kPanelWords =
    Microkernel::kDepth / Microkernel::kPerWord * kPairLanes + 16;

// A transposed a is packed this many rows at a time, so as to use its cache lines whole.
inline constexpr int64_t kMostPackedRows = 96;

template <class Microkernel>
PLAIT_INLINE int64_t words_of(int64_t depth) {
  return core::round_up(core::divide_up(depth, Microkernel::kPerWord), Microkernel::kStepWords);
}

template <class Microkernel, class T>
[[gnu::noinline]] void pack_columns(const Submatrix<T>& b, float* panels, SmallestMagnitude& seen) {
  const auto place = [=](int64_t vector, int64_t word) PLAIT_INLINE_LAMBDA {
    return panels + vector / 2 * kPanelWords<Microkernel> + word * kPairLanes + vector % 2 * kLanes;
  };
  SmallestMagnitude smallest = seen;  // in a register
  const auto keep = [&](float* to, Vec words) PLAIT_INLINE_LAMBDA {
    if constexpr (Microkernel::kGuardsSubnormals) smallest.see(words);
    store_one(to, words);
  };
  if (b.is_along_k) {
    for (int64_t v = 0; v * kLanes < b.lines; ++v) {
      float* const to = place(v, 0);
      TransposedLoader<T>(b.data + v * kLanes * b.stride, b.stride, b.lines - v * kLanes)
          .template read_all<Microkernel::kPerWord>(
              b.depth, [=](int64_t word, Vec words)
                           PLAIT_INLINE_LAMBDA { keep(to + word * kPairLanes, words); });
    }
  } else {
    constexpr int kRun = 4;
    for_each_run<Microkernel::kPerWord, kRun>(
        b, [=](int64_t v, int64_t first, const Vec(&words)[kRun]) PLAIT_INLINE_LAMBDA {
          PLAIT_UNROLL
          for (int j = 0; j < kRun; ++j) keep(place(v, first + j), words[j]);
        });
  }
  seen = smallest;
  for (int64_t word = core::divide_up(b.depth, Microkernel::kPerWord);
       word < words_of<Microkernel>(b.depth); ++word) {
    for (int64_t v = 0; v * kLanes < b.lines; ++v) store_one(place(v, word), Vec{});
  }
}

template <class Microkernel, class T>
[[gnu::noinline]] void pack_rows(const Submatrix<T>& a, float* rows) {
  using Element = std::conditional_t<Microkernel::kPerWord == 1, float, T>;
  const auto row = [=](int64_t line) {
    return reinterpret_cast<Element*>(rows + line * kRowWords);
  };
  if (a.is_along_k) {
    for (int64_t line = 0; line < a.lines; ++line) {
      if constexpr (Microkernel::kPerWord == 1) {
        for_each_pair({0, a.depth}, [=, from = a.data + line * a.stride, to = row(line)](
                                        int64_t k, auto access) PLAIT_INLINE_LAMBDA {
          FullAccess{}.write(to + k, access.read(from + k));
        });
      } else {
        std::memcpy(row(line), a.data + line * a.stride, a.depth * sizeof(T));
      }
    }
    if constexpr (Microkernel::kPerWord == 1) return;  // whole pairs have padded it
  } else {
    for (int64_t k = 0; k < a.depth; k += kLanes) {
      TransposedLoader<T>(a.data + k * a.stride, a.stride, a.depth - k)
          .template read_all<1>(a.lines, [=](int64_t line, Vec values) PLAIT_INLINE_LAMBDA {
            if (line < a.lines) store_one(row(line) + k, values);
          });
    }
  }
  const int64_t padding = words_of<Microkernel>(a.depth) * Microkernel::kPerWord - a.depth;
  for (int64_t line = 0; line < a.lines && padding > 0; ++line) {
    std::memset(row(line) + a.depth, 0, padding * sizeof(Element));
  }
}

inline void watch_rows(const float* rows, int64_t lines, int64_t words, SmallestMagnitude& seen) {
  SmallestMagnitude smallest = seen;
  for (const float* row = rows; row < rows + lines * kRowWords; row += kRowWords) {
    int64_t word = 0;
    for (; word + kLanes <= words; word += kLanes) smallest.see(load(row + word));
    if (word < words) smallest.see(load_first(row + word, words - word));
  }
  seen = smallest;
}

}  // namespace plait::cpu::PLAIT_ISA
