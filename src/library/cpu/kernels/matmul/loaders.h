// Reads an operand of either layout as vectors of words, one line in each lane.
//
// A word is what one multiply-add takes from a line: an fp32 value, or for the bf16 instructions a
// pair of values that follow each other in K.
#pragma once

#include "cpu/matmul_job.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// The most words in a chunk. The microkernel says how many values those are.
inline constexpr int64_t kChunkWords = 256;

// Some rows of a, or columns of b, which are called lines here, over a range of K.
template <class T>
struct Submatrix {
  PLAIT_INLINE Submatrix(const Operand& operand, Range some_lines, Range some_k)
      : data(reinterpret_cast<const T*>(operand.data)),
        stride(operand.stride),
        lines(length(some_lines)),
        depth(length(some_k)),
        is_along_k(operand.is_along_k),
        panel_stride(operand.panel_stride) {
    data += is_along_k ? some_lines.begin * stride + some_k.begin
                       : some_k.begin * stride + offset_of(some_lines.begin);
  }

  // Of a line, where those are adjacent.
  [[nodiscard]] PLAIT_INLINE int64_t offset_of(int64_t line) const {
    return panel_stride == 0 ? line : line / kPanelUnit * panel_stride + line % kPanelUnit;
  }

  const T* data;
  int64_t stride, lines, depth;
  bool is_along_k;
  int64_t panel_stride;
};

// Up to kLanes rows of memory, read across: row i goes to lane i, and the last fills any spare
// lanes.
template <class T>
class TransposedLoader {
 public:
  // The values of each row that one `read` takes.
  static constexpr bool kStaysHalf = std::is_same_v<T, core::Half> && kTransposedHalves > 0;
  static constexpr int64_t kPiece =
      kStaysHalf ? kTransposedHalves : kTransposedWords * 4 / sizeof(T);

  PLAIT_INLINE TransposedLoader(const T* first, int64_t stride, int64_t rows) {
    PLAIT_UNROLL
    for (int i = 0; i < kLanes; ++i) rows_[i] = first + core::min(i, rows - 1) * stride;
  }

  // Of the rows that row(lane) points to.
  PLAIT_INLINE explicit TransposedLoader(const auto& row) {
    PLAIT_UNROLL
    for (int i = 0; i < kLanes; ++i) rows_[i] = row(i);
  }

  // Calls visit(j, vector) for each word j of the piece from `column` on.
  template <int kPerWord, class Visit>
  PLAIT_INLINE void read(int64_t column, const Visit& visit) const {
    const auto row = [&](int i) PLAIT_INLINE_LAMBDA { return rows_[i] + column; };
    if constexpr (kStaysHalf) {
      for_each_transposed_half(row, visit);
    } else if constexpr (sizeof(T) * kPerWord == 4) {
      for_each_transposed(row, visit);
    } else {
      for_each_transposed(row, [&](int j, Vec bits) PLAIT_INLINE_LAMBDA {
        const Pair two = widen_even_odd(bits, T{});
        visit(2 * j, two.low);
        visit(2 * j + 1, two.high);
      });
    }
  }

  // The same for every word of the first `count` columns. Zeros pad the last piece.
  template <int kPerWord, class Visit>
  PLAIT_INLINE void read_all(int64_t count, const Visit& visit) const {
    int64_t column = 0;
    const auto numbered = [&](int j, Vec words)
                              PLAIT_INLINE_LAMBDA { visit(column / kPerWord + j, words); };
    for (; column + kPiece <= count; column += kPiece) read<kPerWord>(column, numbered);
    if (column == count) return;
    T padded[kLanes][kPiece] = {};
    for (int i = 0; i < kLanes; ++i) {
      std::memcpy(padded[i], rows_[i] + column, (count - column) * sizeof(T));
    }
    TransposedLoader(padded[0], kPiece, kLanes).read<kPerWord>(0, numbered);
  }

  PLAIT_INLINE void prefetch_line(int64_t column) const {
    PLAIT_UNROLL
    for (const T* const row : rows_) prefetch(row + column);
  }

 private:
  const T* rows_[kLanes];
};

// Reads a part whose lines are adjacent, kRun words of K at a time. For each vector of lines it
// calls body(vector, first word, words). Zeros pad the last run and the last vector.
template <int kPerWord, int kRun, class T, class Body>
PLAIT_INLINE void for_each_run(const Submatrix<T> part, const Body& body) {
  for (int64_t k = 0; k < part.depth; k += kRun * kPerWord) {
    const T* const first = part.data + k * part.stride;
    const auto run = [&](int64_t vector, const auto& row) PLAIT_INLINE_LAMBDA {
      Vec words[kRun];
      PLAIT_UNROLL
      for (int j = 0; j < kRun; ++j) {
        if constexpr (kPerWord == 1) {
          words[j] = row(j);
        } else {
          words[j] = as_pairs(row(2 * j), row(2 * j + 1));
        }
      }
      body(vector, k / kPerWord, words);
    };
    const int64_t whole = k + kRun * kPerWord <= part.depth ? part.lines / kLanes : 0;
    for (int64_t v = 0; v < whole; ++v) {
      const T* const from = first + part.offset_of(v * kLanes);
      run(v, [&](int j) PLAIT_INLINE_LAMBDA { return load(from + j * part.stride); });
    }
    for (int64_t v = whole; v * kLanes < part.lines; ++v) {
      const int64_t count = core::min(part.lines - v * kLanes, kLanes);
      const T* const from = first + part.offset_of(v * kLanes);
      run(v, [&](int j) PLAIT_INLINE_LAMBDA {
        return k + j < part.depth ? load_first(from + j * part.stride, count) : Vec{};
      });
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
