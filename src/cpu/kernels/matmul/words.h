// Reads an operand of either layout as vectors of words, one line in each lane.
//
// A word is what one multiply-add takes from a line: an fp32 value, or for the bf16 instructions a pair
// of values that follow each other in K.
#pragma once

#include "cpu/matmul_job.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// A chunk is this many words. It shapes the tree of sums, so it is a constant and never a knob.
inline constexpr int64_t kChunkWords = 256;

// One chunk of some lines of an operand.
template <class T>
struct Patch {
  PLAIT_INLINE Patch(const Operand& operand, Range some_lines, Range some_k)
      : data(reinterpret_cast<const T*>(operand.data) +
             (operand.is_along_k ? some_lines.begin * operand.stride + some_k.begin
                                 : some_k.begin * operand.stride + some_lines.begin)),
        stride(operand.stride),
        lines(length(some_lines)),
        depth(length(some_k)),
        is_along_k(operand.is_along_k) {}

  const T* data;
  int64_t stride, lines, depth;
  bool is_along_k;
};

template <class T>
[[gnu::noinline]] void pad_with_zeros(const T* from, int64_t stride, int64_t rows, int64_t count,
                                      Vec (&to)[kLanes]) {
  for (Vec& row : to) row = Vec{};
  for (int64_t r = 0; r < rows; ++r) std::memcpy(&to[r], from + r * stride, count * sizeof(T));
}

// Calls visit(j, vector) for each word j of one vector's worth of kLanes rows, with row i's in lane i.
// Beyond `rows` and `count` they are zero.
template <int kPerWord, class T, class Visit>
PLAIT_INLINE void for_each_across(const T* from, int64_t stride, int64_t rows, int64_t count,
                                  const Visit& visit) {
  constexpr int64_t kRun = sizeof(Vec) / sizeof(T);
  Vec padded[kLanes];
  if (rows < kLanes || count < kRun) [[unlikely]] {
    pad_with_zeros(from, stride, core::smaller(rows, kLanes), core::smaller(count, kRun), padded);
    from = reinterpret_cast<const T*>(padded);
    stride = kRun;
  }
  for_each_transposed(reinterpret_cast<const std::byte*>(from), stride * int64_t{sizeof(T)},
                      [&](int j, Vec bits) PLAIT_INLINE_LAMBDA {
                        if constexpr (sizeof(T) * kPerWord == 4) {
                          visit(j, bits);
                        } else {
                          const Pair two = widen_even_odd(bits, T{});
                          visit(2 * j, two.low);
                          visit(2 * j + 1, two.high);
                        }
                      });
}

// One word of `count` adjacent lines, where K has `depth` values left.
template <int kPerWord, bool kIsWhole, class T>
PLAIT_INLINE Vec read_word(const T* from, int64_t stride, int64_t count, int64_t depth) {
  const auto row = [&](int k) PLAIT_INLINE_LAMBDA {
    if constexpr (kIsWhole) {
      return load(from + k * stride);
    } else {
      return k < depth ? load_first(from + k * stride, core::smaller(count, kLanes)) : Vec{};
    }
  };
  if constexpr (kPerWord == 1) {
    return row(0);
  } else {
    return as_pairs(row(0), row(1));
  }
}

// Reads a patch in the order of its memory, but each line in the order of K. For each short run of
// words of each vector of lines it calls body(vector, first word, read), where read(visit) calls
// visit(j, words) for each word of the run. A last run is padded with zeros.
template <int kPerWord, int kRunAcross, class T, class Body>
PLAIT_INLINE void for_each_run(const Patch<T> patch, int64_t vectors_at_once, const Body& body) {
  const int64_t vectors = core::divide_up(patch.lines, kLanes);
  if (patch.is_along_k) {
    // A whole cache line at a time: the lines' strides are often such that they evict each other.
    constexpr int64_t kLine = 64 / sizeof(T);
    constexpr int64_t kPiece = sizeof(Vec) / sizeof(T);
    for (int64_t first = 0; first < vectors; first += vectors_at_once) {
      for (int64_t k = 0; k < patch.depth; k += kLine) {
        for (int64_t v = first; v < core::smaller(first + vectors_at_once, vectors); ++v) {
          const T* const from = patch.data + v * kLanes * patch.stride + k;
          for (int64_t done = 0; done < kLine && k + done < patch.depth; done += kPiece) {
            body(v, (k + done) / kPerWord, [&](const auto& visit) PLAIT_INLINE_LAMBDA {
              for_each_across<kPerWord>(from + done, patch.stride, patch.lines - v * kLanes,
                                        patch.depth - k - done, visit);
            });
          }
        }
      }
    }
    return;
  }
  for (int64_t k = 0; k < patch.depth; k += kRunAcross * kPerWord) {
    const auto run = [&]<bool kIsWhole>(int64_t v) PLAIT_INLINE_LAMBDA {
      body(v, k / kPerWord, [&](const auto& visit) PLAIT_INLINE_LAMBDA {
        PLAIT_UNROLL
        for (int j = 0; j < kRunAcross; ++j) {
          const int64_t own = k + j * kPerWord;
          visit(j, read_word<kPerWord, kIsWhole>(patch.data + own * patch.stride + v * kLanes,
                                                 patch.stride, patch.lines - v * kLanes,
                                                 patch.depth - own));
        }
      });
    };
    const int64_t whole = k + kRunAcross * kPerWord <= patch.depth ? patch.lines / kLanes : 0;
    for (int64_t v = 0; v < whole; ++v) run.template operator()<true>(v);
    for (int64_t v = whole; v < vectors; ++v) run.template operator()<false>(v);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
