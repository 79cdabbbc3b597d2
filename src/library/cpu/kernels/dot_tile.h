// Dot products of a few tokens with a few weight rows, held in registers.
//
// Each (token, row) has its own LaneSums, whatever the tile's shape. That is why a token alone gets
// the bits that it gets in a batch.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/simd/lane_sums.h"

namespace plait::cpu::PLAIT_ISA {

// A panel is one chunk of several tokens, in fp32, zero-padded to whole pairs of vectors. Its rows
// are skewed so that they fall into different cache sets.
inline constexpr int64_t kPanelStride = kChunk + 16;

// A group's panel takes half of a 32 KiB first-level cache.
inline constexpr int64_t kGroupTokens = 2 * kTileTokens;

template <class W>
struct Dots {
  const float* panel;
  const W* weights;
  int64_t weights_stride;
  int64_t width;
  LaneSums* sums;  // [token][row], added to
  int64_t sums_stride;

  [[nodiscard]] PLAIT_INLINE Dots from(int64_t token, int64_t row) const {
    return {panel + token * kPanelStride,
            weights + row * weights_stride,
            weights_stride,
            width,
            sums + token * sums_stride + row,
            sums_stride};
  }
};

template <int kTokens, int kRows, class W>
PLAIT_INLINE void dot_step(const float* panel, const W* const (&rows)[kRows], int64_t column,
                           Vec (&sums)[kTokens][kRows]) {
  Vec weights[kRows];
  PLAIT_UNROLL
  for (int r = 0; r < kRows; ++r) weights[r] = load(rows[r] + column);
  PLAIT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Vec values = load(panel + t * kPanelStride + column);
    PLAIT_UNROLL
    for (int r = 0; r < kRows; ++r) accumulate(sums[t][r], values, weights[r]);
  }
}

// The tile covers whole steps of this many columns, and prefetches a line of each piece in each.
inline constexpr int64_t kDotStep = kChunk / (RowPrefetcher::kPieceBytes / 64);

inline constexpr int kTileSums = kTileTokens * kTileRows;

// Where the registers cannot hold every part of the sums, it passes over the columns for each.
template <int kTokens, int kRows, class W>
[[gnu::noinline]] void dot_tile(const Dots<W>& dots, RowPrefetcher& prefetcher) {
  constexpr int kParts = kTokens * kRows * kSumParts <= kTileSums ? kSumParts : 1;
  constexpr int kPieces = kTokens == 1 ? 0 : kSumParts > 1 ? 1 : kTokens * kRows > 12 ? 3 : 2;
  for (int first = 0; first < kSumParts; first += kParts) {
    const std::byte* pieces[kPieces + 1];
    for (int p = 0; p < kPieces; ++p) pieces[p] = prefetcher.take();
    const W* rows[kRows];
    PLAIT_UNROLL
    for (int r = 0; r < kRows; ++r)
      rows[r] = dots.weights + r * dots.weights_stride + first * kLanes;

    Vec sums[kParts][kTokens][kRows];
    const auto for_each_sum = [&, memory = dots.sums,
                               stride = dots.sums_stride](auto visit) PLAIT_INLINE_LAMBDA {
      PLAIT_UNROLL
      for (int k = 0; k < kParts * kTokens * kRows; ++k) {
        const int part = k % kParts, r = k / kParts % kRows, t = k / kParts / kRows;
        visit(sums[part][t][r], memory[t * stride + r].parts[first + part]);
      }
    };
    for_each_sum([](Vec& sum, Vec& memory) PLAIT_INLINE_LAMBDA { sum = memory; });
    const float* panel = dots.panel + first * kLanes;
    for (const float* const end = panel + dots.width / kDotStep * kDotStep; panel < end;
         panel += kDotStep) {
      PLAIT_UNROLL
      for (int k = 0; k < kDotStep / kSumLanes * kParts; ++k)
        dot_step(panel, rows, k / kParts * kSumLanes + k % kParts * kLanes, sums[k % kParts]);
      PLAIT_UNROLL
      for (int r = 0; r < kRows; ++r) advance(rows[r], kDotStep);
      for (int p = 0; p < kPieces; ++p) {
        prefetch(pieces[p]);
        pieces[p] += 64;
      }
    }
    for_each_sum([](Vec& sum, Vec& memory) PLAIT_INLINE_LAMBDA { memory = sum; });
  }
}

// The columns after the last whole step.
template <class W>
void dot_remainder(const Dots<W>& dots, int64_t tokens, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const Range rest = {dots.width / kDotStep * kDotStep, dots.width};
    for_each_pair(rest, [&](int64_t column, auto access) {
      const Pair weights = access.read(dots.weights + row * dots.weights_stride + column);
      for (int64_t token = 0; token < tokens; ++token) {
        const Pair values = FullAccess{}.read(dots.panel + token * kPanelStride + column);
        Vec* const parts = dots.sums[token * dots.sums_stride + row].parts;
        Vec& low = parts[column / kLanes % kSumParts];
        low = fma(values.low, weights.low, low);
        Vec& high = parts[(column / kLanes + 1) % kSumParts];
        high = fma(values.high, weights.high, high);
      }
    });
  }
}

// Covers `tokens`, a multiple of kTokens, by `rows`, with the tallest tiles that fit.
template <int kTokens, int kRows, class W>
void dot_rows(const Dots<W>& dots, int64_t tokens, int64_t rows, RowPrefetcher& prefetcher) {
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) {
    for (int64_t token = 0; token < tokens; token += kTokens) {
      dot_tile<kTokens, kRows>(dots.from(token, row), prefetcher);
    }
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows > 2 ? 2 : 1;
    if (row < rows) dot_rows<kTokens, kFewer>(dots.from(0, row), tokens, rows - row, prefetcher);
  }
}

inline constexpr int kLoneTokenRows = core::min(8, kTileSums / kSumParts);

template <int kTokens, class W>
void dot_tokens(const Dots<W>& dots, int64_t tokens, int64_t rows, RowPrefetcher& prefetcher) {
  // Fewer tokens leave registers for more rows, which keeps more loads and sums in flight.
  constexpr int kRows = kTokens == 1 ? kLoneTokenRows : kTileRows;
  const int64_t covered = tokens / kTokens * kTokens;
  if (covered > 0) dot_rows<kTokens, kRows>(dots, covered, rows, prefetcher);
  if constexpr (kTokens > 1) {
    if (covered < tokens) {
      dot_tokens<kTokens - 1>(dots.from(covered, 0), tokens - covered, rows, prefetcher);
    }
  }
}

template <class W>
void add_dots(const Dots<W>& dots, int64_t tokens, int64_t rows, RowPrefetcher& prefetcher) {
  // Where the registers allow it, a whole group goes in one tile and reads each weight once.
  constexpr int kGroupRows = kTileSums / kGroupTokens;
  if (kGroupRows >= 3 && tokens == kGroupTokens) {
    dot_rows<kGroupTokens, kGroupRows>(dots, tokens, rows, prefetcher);
  } else {
    dot_tokens<kTileTokens>(dots, tokens, rows, prefetcher);
  }
  if (dots.width % kDotStep != 0) dot_remainder(dots, tokens, rows);
}

}  // namespace plait::cpu::PLAIT_ISA
