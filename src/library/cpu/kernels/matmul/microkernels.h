// The GEMM microkernels. Each multiplies a few packed rows of a by one panel of b, over one chunk
// of K, with the sums in registers.
#pragma once

#include "cpu/kernels/matmul/pack.h"
#include "cpu/kernels/matmul/prefetch.h"

namespace plait::cpu::PLAIT_ISA {

struct Tile {
  const float* rows = nullptr;
  int64_t row_stride;
  const void* panel = nullptr;  // of words, or of b's own values where it is read in place
  int64_t word_stride;
  int64_t panel_stride;
  int64_t words;
  float* sums = nullptr;
  int64_t sums_stride;
  bool adds;  // to what `sums` holds
};

// The bf16 dot product has the bits of two multiply-adds, the odd element first. So every type on
// every level takes K in the order 1, 0, 3, 2, ...
PLAIT_INLINE constexpr int odd_first(int turn) { return turn ^ 1; }

// Broadcasts a word of each row against the panel's vectors, with the sums in registers.
template <int kValuesPerWord>
struct VectorMicrokernel {
  static constexpr int kPerWord = kValuesPerWord;
  // Of a chunk. It shapes the tree of sums, so it is a constant and never a knob.
  static constexpr int64_t kDepth = 256;
  static constexpr int kStepWords = 4;
  static constexpr int kRows = kTileTokens * kTileRows / 2;
  // Exactly three vectors of columns go in one lower tile. A tile of one would wait on its own
  // sums.
  static constexpr int kRowsOfThree = kRows * 2 / 3;
  static constexpr bool kHasRowKernel = true;
  // Where the dot product would count something as zero, the block is done again in fp32.
  static constexpr bool kGuardsSubnormals = kPerWord == 2;
  static constexpr bool kTakesAnyRowStride = kRows <= 6;  // more would not find address registers

  // A pair of vectors of columns, straight from a prepared b. It widens them as it reads.
  template <class T, int kHeight = kRows>
  static void multiply_in_place(const Tile& tile, int64_t rows, const PrefetchList& prefetches) {
    if (rows == kHeight) return multiply_in_registers<kHeight, 2, false, T>(tile, prefetches);
    if constexpr (kHeight > 1) multiply_in_place<T, kHeight - 1>(tile, rows, prefetches);
  }

  template <int kHeight = kRows>
  static void multiply(const Tile& tile, int64_t rows, int64_t columns,
                       const PrefetchList& prefetches) {
    if (rows == kHeight) {
      if constexpr (kHeight <= kRowsOfThree) {
        if (columns > kPairLanes) return multiply_in_registers<kHeight, 3>(tile, prefetches);
      }
      if constexpr (kHeight == kRows) {  // nearly all of a large product
        if (columns > kLanes && tile.row_stride == kRowWords && tile.word_stride == kPairLanes) {
          return multiply_in_registers<kRows, 2, true>(tile, prefetches);
        }
      }
      columns > kLanes ? multiply_in_registers<kHeight, 2>(tile, prefetches)
                       : multiply_in_registers<kHeight, 1>(tile, prefetches);
    } else if constexpr (kHeight > 1) {
      multiply<kHeight - 1>(tile, rows, columns, prefetches);
    }
  }

 private:
  // A large tile takes its panel faster than the hardware brings it from the second-level cache.
  static constexpr int kWordsAhead = 12;
  template <class T>
  PLAIT_INLINE static void fetch_ahead(const T* word) {
    for (int lane = 0; lane < kPairLanes; lane += 64 / sizeof(T)) __builtin_prefetch(word + lane);
  }

  template <int kVectors>
  PLAIT_INLINE static void add_row(Vec (&sums)[kVectors], Vec factor,
                                   const Vec (&columns)[kVectors]) {
    if constexpr (kVectors == 1 && kPerWord == 1) {
      sums[0] = fma(factor, columns[0], sums[0]);  // which can do the broadcast too
    } else {
      PLAIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPerWord == 1) {
          accumulate(sums[v], factor, columns[v]);
        } else {
          accumulate_pairs(sums[v], factor, columns[v]);
        }
      }
    }
  }

  template <int kHeight, int kVectors, bool kIsPacked = false, class T = float>
  [[gnu::noinline]] static void multiply_in_registers(const Tile& tile,
                                                      const PrefetchList& prefetches) {
    Vec sums[kHeight][kVectors];
    PLAIT_UNROLL
    for (int k = 0; k < kHeight * kVectors; ++k) sums[k / kVectors][k % kVectors] = Vec{};
    for (int r = 0; r < kHeight; ++r) __builtin_prefetch(tile.sums + r * tile.sums_stride, 1);
    const float* rows = tile.rows;
    const auto* panel = static_cast<const T*>(tile.panel);
    const int64_t row_stride = kTakesAnyRowStride && !kIsPacked ? tile.row_stride : kRowWords;
    const int64_t third = tile.panel_stride;
    const int64_t word_stride = kIsPacked ? kPairLanes : tile.word_stride;
    run_steps<2>(tile.words / kStepWords, prefetches, [&]() PLAIT_INLINE_LAMBDA {
      PLAIT_UNROLL
      for (int turn = 0; turn < kStepWords; ++turn) {
        const int word = kPerWord == 1 ? odd_first(turn) : turn;
        const T* const from = panel + (word % 2) * word_stride;
        Vec columns[kVectors];
        PLAIT_UNROLL
        for (int v = 0; v < kVectors; ++v) columns[v] = load(from + (v < 2 ? v * kLanes : third));
        if constexpr (kHeight * kVectors > 12) fetch_ahead(from + kWordsAhead * word_stride);
        if (turn % 2 == 1) panel += 2 * word_stride;
        PLAIT_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          add_row(sums[r], splat(rows[r * row_stride + word]), columns);
        }
      }
      advance(rows, kStepWords);
      advance(panel, 0);
    });
    float* const memory = tile.sums;
    const int64_t stride = tile.sums_stride;
    const bool adds = tile.adds;
    PLAIT_UNROLL
    for (int k = 0; k < kHeight * kVectors; ++k) {
      float* const to = memory + k / kVectors * stride + k % kVectors * kLanes;
      const Vec sum = sums[k / kVectors][k % kVectors];
      store_one(to, adds ? load(to) + sum : sum);
    }
  }
};

using Fp32Microkernel = VectorMicrokernel<1>;

#ifdef __AMX_BF16__

// Four tiles of 16 by 16 sums, from two of a and two of b.
class AmxMicrokernel : TileRegisters {
 public:
  static constexpr int kPerWord = 2;
  static constexpr int64_t kDepth = 512;
  static constexpr int kStepWords = 16;
  static constexpr int kRows = 32;
  static constexpr int kRowsOfThree = 0;
  static constexpr bool kHasRowKernel = false;  // a vector instruction would round differently
  static constexpr bool kGuardsSubnormals = false;
  static constexpr bool kTakesAnyRowStride = false;

  // Rows and columns beyond those asked for hold whatever was there, and their sums go unused.
  static void multiply(const Tile& tile, int64_t rows, int64_t columns,
                       const PrefetchList& prefetches) {
    Pair sums[kRows];
    const float* a = tile.rows;
    const auto* b = static_cast<const float*>(tile.panel);
    zero_tile_sums();
    run_steps<8>(tile.words / kStepWords, prefetches, [&]() PLAIT_INLINE_LAMBDA {
      add_tile_products<true>(a, 4 * kRowWords, b, sizeof(Pair), rows > 16, columns > 16, [] {});
      a += kStepWords;
      b += kStepWords * kPairLanes;
    });
    store_tile_sums(sums, sizeof(Pair), columns > 16);
    for (int64_t r = 0; r < rows; ++r) {
      float* const to = tile.sums + r * tile.sums_stride;
      const Pair sum = {sums[r].low, columns > 16 ? sums[r].high : Vec{}};
      FullAccess{}.write(to, tile.adds ? FullAccess{}.read(to) + sum : sum);
    }
  }
};

using BFloat16Microkernel = AmxMicrokernel;
#elif defined(__AVX512BF16__)
using BFloat16Microkernel = VectorMicrokernel<2>;
#else
using BFloat16Microkernel = Fp32Microkernel;
#endif

template <class T>
using MicrokernelOf =
    std::conditional_t<std::is_same_v<T, core::BFloat16>, BFloat16Microkernel, Fp32Microkernel>;

}  // namespace plait::cpu::PLAIT_ISA
