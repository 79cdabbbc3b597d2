// The units that multiply pairs of bf16: AVX-512's dot product, and AMX. fp32_unit.h says what a
// unit is. Both have its bits, except that they count subnormal values as zero. So they watch their
// operands, and give up on a task in which one could arise.
#pragma once

#include "cpu/kernels/product/exponents.h"
#include "cpu/kernels/product/fp32_unit.h"

namespace plait::cpu::PLAIT_ISA {

// No subnormal arises if every product is a multiple of the least normal value, 2^-126. A bf16 has
// seven bits after its point, so that holds if the factors' exponents add up to -112 or more.
inline constexpr int kLeastWeightExponent = -48;
inline constexpr int kLeastRowExponent = -112 - kLeastWeightExponent;
// Within these, a run's sum cannot overflow, so it is the same with its scale folded in.
inline constexpr int kMostRowExponent = 64;
inline constexpr int kMostFoldedExponent = 32;

// Swaps one half between two words: (a.low, a.high), (b.low, b.high) become the pair of the lows
// and the pair of the highs, with a's in the low half.
PLAIT_INLINE Pair transpose_halves(Vec first, Vec second) {
  const auto a = std::bit_cast<Words>(first);
  const auto b = std::bit_cast<Words>(second);
  return {std::bit_cast<Vec>((a & 0xffff) | b << 16),
          std::bit_cast<Vec>(a >> 16 | (b & 0xffff0000))};
}

// `arrange` orders a run's 16 pairs.
PLAIT_INLINE bool pack_pairs(const ProductJob& job, Range rows, Range runs, float* to,
                             const auto& arrange) {
  static_assert(sizeof(Vec) == kRun * sizeof(core::BFloat16));
  pack_rows<core::BFloat16>(job, rows, runs, reinterpret_cast<core::BFloat16*>(to));
  Exponents exponents;
  for (float* const end = to + length(rows) * length(runs) * kLanes; to < end; to += kLanes) {
    exponents.see(load(to));
    arrange(to);
  }
  return exponents.are_within(kLeastRowExponent, kMostRowExponent);
}

// Calls body<kFormat>() for the formats whose values are all bf16.
PLAIT_INLINE void with_bf16_format(WeightFormat format, const auto& body) {
  with_format(format, [&]<WeightFormat kFormat>() PLAIT_INLINE_LAMBDA {
    if constexpr (kFormat >= WeightFormat::kBf16) body.template operator()<kFormat>();
  });
}

struct DotUnit {
  static constexpr int kValuesPerWord = 2;
  static constexpr WeightFormat kDecoded = WeightFormat::kBf16;
  static constexpr bool kInspectsWeights = true;
  static constexpr int64_t kRows = kTallTile;
  static constexpr int64_t kFewRows = 36;
  using Decoded = PackedCell<kDecoded, 2>;

  // A few rows of bf16 are bound by memory, and watching the weights would cost more than it saved.
  static bool takes(const WeightMatrix& weight, int64_t rows) {
    return weight.format > kDecoded || (weight.format == kDecoded && rows > kShortTile);
  }

  static TileKind direct_tile(const WeightMatrix& weight, const ProductTask& task) {
    TileKind kind;
    if (length(task.rows) > kShortTile) return kind;
    with_bf16_format(weight.format, [&]<WeightFormat kFormat>() {
      if constexpr (kFormat != kDecoded) {
        using Cell = PackedCell<kFormat, 2>;
        kind = has_whole_strips(weight, task.runs)
                   ? TileKind{multiply_runs_along_k<Cell>, kShortTile, true}
                   : TileKind{multiply_runs<Cell, kShortTile>, kShortTile};
      }
    });
    return kind;
  }

  static bool pack(const ProductJob& job, Range rows, Range runs, float* to) {
    // Of each four values, (2, 0) and (3, 1).
    static constexpr Bytes kOrder = table_of_16([](int k) {
      const int place = k / 2 % 4;
      return k / 8 * 8 + 2 * (place / 2 + 2 - place % 2 * 2) + k % 2;
    });
    return pack_pairs(job, rows, runs, to, [](float* run) PLAIT_INLINE_LAMBDA {
      store_one(run, std::bit_cast<Vec>(look_up(std::bit_cast<Bytes>(load(run)), kOrder)));
    });
  }

  static bool decode(WeightFormat format, const DecodeWork& work) {
    Exponents exponents;
    with_bf16_format(format, [&]<WeightFormat kFormat>() PLAIT_INLINE_LAMBDA {
      using Cell = PackedCell<kFormat, 2>;
      for_each_vector_of<Cell, Decoded>(
          work, [&](const std::byte* from, std::byte* to, int64_t, int64_t) PLAIT_INLINE_LAMBDA {
            Vec earlier = {};
            for_each_step_of<Cell>(from, [&](int step, Vec pairs) PLAIT_INLINE_LAMBDA {
              if constexpr (Cell::kIsQuantised) return store_words(to, step, pairs);
              exponents.see(pairs);
              if (step % 2 == 1) {
                const Pair both = transpose_halves(pairs, earlier);
                store_words(to, step - 1, both.low);
                store_words(to, step, both.high);
              }
              earlier = pairs;
            });
          });
    });
    return exponents.are_within(kLeastWeightExponent, 128);
  }

  static void multiply(const TileWork& work) { multiply_runs<Decoded, kRows>(work); }
};

#ifdef PLAIT_HAS_TILES

// Its tile is 32 rows by a group, and its pairs are neighbours, as they are in memory. Leaving the
// tile registers is slow, so a scale for each run is folded into the decoded weights.
struct TileUnit : TileRegisters {
  static constexpr int kValuesPerWord = 2;
  static constexpr WeightFormat kDecoded = WeightFormat::kBf16;
  static constexpr bool kInspectsWeights = true;
  static constexpr int64_t kRows = 32;
  static constexpr int64_t kFewRows = 64;
  using Decoded = PackedCell<kDecoded, 2>;

  static bool takes(const WeightMatrix& weight, int64_t rows) {
    return weight.format >= kDecoded && rows > kShortTile &&
           (weight.scales.is_e8m0 || !has_scale_for_each_run(weight));
  }

  static TileKind direct_tile(const WeightMatrix& /*weight*/, const ProductTask& /*task*/) {
    return {};
  }

  static bool pack(const ProductJob& job, Range rows, Range runs, float* to) {
    return pack_pairs(job, rows, runs, to, [](float* /*run*/) PLAIT_INLINE_LAMBDA {});
  }

  static bool decode(WeightFormat format, const DecodeWork& work) {
    Exponents weights;
    Exponents scales;
    with_bf16_format(format, [&]<WeightFormat kFormat>() PLAIT_INLINE_LAMBDA {
      using Cell = PackedCell<kFormat, 2>;
      for_each_vector_of<Cell, Decoded>(work, [&](const std::byte* from, std::byte* to, int64_t run,
                                                  int64_t column) PLAIT_INLINE_LAMBDA {
        if constexpr (!Cell::kIsQuantised) {
          for_each_step_of<Cell>(from, [&](int step, Vec pairs) PLAIT_INLINE_LAMBDA {
            weights.see(pairs);
            store_words(to, step, pairs);
          });
        } else if (work.scales == nullptr) {
          decode_neighbours<Cell>(from, to, [](Vec pairs) PLAIT_INLINE_LAMBDA { return pairs; });
        } else {
          const Vec scale = load(work.scales + run * kGroupColumns + column);
          const Vec twice = as_pairs(scale, scale);
          scales.see(twice);
          decode_neighbours<Cell>(from, to, [&](Vec pairs) PLAIT_INLINE_LAMBDA {
            return times_power_of_two<kFormat == WeightFormat::kFp8>(pairs, twice);
          });
        }
      });
    });
    return weights.are_within(kLeastWeightExponent, 128) &&
           scales.are_within(-kMostFoldedExponent, kMostFoldedExponent);
  }

  // Registers 0 to 3 hold the sums, 4 and 5 rows of x, and 6 and 7 a cell's two panels. Rows and
  // columns beyond the work's hold whatever was there, and their sums go unused.
  static void multiply(const TileWork& work) {
    constexpr int64_t kStride = kGroupColumns * sizeof(float);
    const bool is_tall = work.rows > 16;
    const bool is_wide = work.columns > 16;
    const auto for_each_quarter = [&](const auto& visit) PLAIT_INLINE_LAMBDA {
      visit.template operator()<0>(0);
      if (is_wide) visit.template operator()<1>(kLineBytes);
      if (is_tall) visit.template operator()<2>(16 * kStride);
      if (is_tall && is_wide) visit.template operator()<3>(16 * kStride + kLineBytes);
    };
    const Range columns = {0, core::round_up(work.columns, kLanes)};
    for (int64_t run = 0; run < work.runs;) {
      float* const sums = work.totals.at(work.steps[run].level);
      for_each_quarter([&]<int kTile>(int64_t offset) PLAIT_INLINE_LAMBDA {
        work.steps[run].starts_level ? zero_tile<kTile>() : load_tile<kTile>(sums, offset, kStride);
      });
      do {
        const float* const x = work.x + run * work.x_stride;
        const std::byte* const cell = work.cells + run * work.cell_stride;
        for_each_quarter([&]<int kTile>(int64_t /*offset*/) PLAIT_INLINE_LAMBDA {
          if constexpr (kTile % 2 == 0)
            load_tile<4 + kTile / 2>(x, kTile * 8 * kLineBytes, kLineBytes);
          if constexpr (kTile < 2)
            load_tile<6 + kTile, true>(cell, kTile * 16 * kLineBytes, kLineBytes);
          multiply_tiles<kTile, 4 + kTile / 2, 6 + kTile % 2>();
        });
        work.ahead[0].tick();
        work.ahead[1].tick();
        ++run;
      } while (run < work.runs && !work.steps[run].starts_level);
      for_each_quarter([&]<int kTile>(int64_t offset)
                           PLAIT_INLINE_LAMBDA { store_tile<kTile>(sums, offset, kStride); });
      if (const RunStep last = work.steps[run - 1]; last.ends_share || last.merges > 0)
        close_step(last, work.totals, work.rows, columns, work.scales + (run - 1) * kGroupColumns);
    }
  }

 private:
  template <class Cell>
  PLAIT_INLINE static void decode_neighbours(const std::byte* from, std::byte* to,
                                             const auto& scale) {
    Vec even = {};
    for_each_step_of<Cell>(from, [&](int step, Vec pairs) PLAIT_INLINE_LAMBDA {
      if (step % 2 == 1) {
        const Pair both = transpose_halves(even, pairs);
        store_words(to, step - 1, scale(both.high));
        store_words(to, step, scale(both.low));
      }
      even = pairs;
    });
  }

  // Adds to the exponents of all but zeros and NaNs.
  template <bool kMayBeNaN>
  PLAIT_INLINE static Vec times_power_of_two(Vec pairs, Vec powers) {
    const auto values = std::bit_cast<Halves>(pairs);
    const Halves scaled = values + (std::bit_cast<Halves>(powers) - 0x3f80);
    const Halves size = values & 0x7fff;
    return std::bit_cast<Vec>((kMayBeNaN ? size - 1 < 0x7f7f : size != 0) ? scaled : values);
  }
};

#endif

}  // namespace plait::cpu::PLAIT_ISA
