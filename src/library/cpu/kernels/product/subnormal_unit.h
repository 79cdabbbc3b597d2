// The unit for a few rows of bf16 by FP8 or MXFP4, on AVX2. fp32_unit.h says what a unit is.
//
// Such a product is bound by decoding the weights, and most of that work goes to their exponent's
// bias and their subnormal codes. This unit does neither. It only moves a code's bits to their
// places in an fp32, which is then the code's value times a tiny power of two, and is subnormal
// where the code is. To make up for that, x is raised by 2^100, and each run's sum by the rest.
// Powers of two change no rounding, so the bits are those of the other units.
//
// It pays only on a CPU whose multiply-adds take subnormal operands at full speed.
#pragma once

#include "cpu/kernels/product/exponents.h"
#include "cpu/kernels/product/fp32_unit.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr float kRowFactor = 0x1p100F;
// Within these, x stays finite, and every product is a multiple of the least subnormal, 2^-149.
inline constexpr int kLeastRaisedExponent = -112;
inline constexpr int kMostRaisedExponent = 27;

template <WeightFormat kFormat>
struct LoweredCell : PackedCell<kFormat> {
  static constexpr bool kIsLowered = true;

  // Each half of a word holds a code in the places of a bf16, amid bits that are still to be
  // masked.
  PLAIT_INLINE static auto decode(const std::byte* from) {
    const Vec words = load_words(from);
    if constexpr (kIsFp8) {
      const Pair bytes = widen_signed_bytes<4>(words);
      return Decoded<2>{bytes.low, bytes.high};
    } else {
      const Pair even = widen_signed_bytes<2>(std::bit_cast<Vec>(std::bit_cast<Words>(words) << 4));
      const Pair odd = widen_signed_bytes<2>(words);
      return Decoded<4>{even.low, odd.low, even.high, odd.high};
    }
  }

  PLAIT_INLINE static Vec factors(const auto& decoded, int step) {
    constexpr int kPairs = PackedCell<kFormat>::kStepsPerWord / 2;
    constexpr uint32_t kSignAndMagnitude = kIsFp8 ? 0x87f00000 : 0x81c00000;
    const auto pair = std::bit_cast<Words>(decoded.pairs[step % kPairs]);
    return std::bit_cast<Vec>((step < kPairs ? pair << 16 : pair) & kSignAndMagnitude);
  }

  // What a run's sums must be multiplied by. It is NaN for a column that has FP8's code for NaN.
  PLAIT_INLINE static Vec correction(const std::byte* words) {
    if constexpr (!kIsFp8) return splat(0x1p126F / kRowFactor);
    constexpr int kRunWords = PackedCell<kFormat>::kRunWords;
    // It reads back from the end, or the compiler would keep a copy of every word for it.
    advance(words, kRunWords * kLineBytes);
    Bytes most = {};
    PLAIT_UNROLL
    for (int word = -kRunWords; word < 0; ++word) {
      const auto codes = std::bit_cast<Bytes>(load_words(words + word * kLineBytes));
      const Bytes magnitudes = codes | 0x80;
      most = magnitudes > most ? magnitudes : most;
    }
    const auto has_nan = std::bit_cast<Words>(std::bit_cast<Words>(most == 0xff) != 0);
    return std::bit_cast<Vec>(std::bit_cast<Words>(splat(0x1p120F / kRowFactor)) | has_nan);
  }

 private:
  static constexpr bool kIsFp8 = kFormat == WeightFormat::kFp8;
};

struct SubnormalUnit : Fp32Unit {
  // With more rows than three tiles have, it pays to decode the weights only once.
  static bool takes(const WeightMatrix& weight, int64_t rows) {
    return weight.format > WeightFormat::kBf16 && rows <= 3 * kShortTile;
  }

  static TileKind direct_tile(const WeightMatrix& weight, const ProductTask& task) {
    const auto tile = [&]<class Cell>() -> TileKind {
      if (length(task.rows) <= kShortTile && has_whole_strips(weight, task.runs))
        return {multiply_runs_along_k<Cell>, kShortTile, true};
      return {multiply_runs<Cell, kShortTile>, kShortTile};
    };
    return weight.format == WeightFormat::kFp8 ? tile.operator()<LoweredCell<WeightFormat::kFp8>>()
                                               : tile.operator()<LoweredCell<WeightFormat::kFp4>>();
  }

  static bool pack(const ProductJob& job, Range rows, Range runs, float* to) {
    pack_rows<core::BFloat16>(job, rows, runs, to);
    Exponents exponents;
    for (float* const end = to + length(rows) * length(runs) * kRun; to < end; to += kLanes) {
      exponents.see(load(to));
      store_one(to, load(to) * kRowFactor);
    }
    return exponents.are_within(kLeastRaisedExponent, kMostRaisedExponent);
  }

  // It has only its direct tile, which cannot take rows that are too long to be packed at once.
  static bool decode(WeightFormat /*format*/, const DecodeWork& /*work*/) { return false; }
};

}  // namespace plait::cpu::PLAIT_ISA
