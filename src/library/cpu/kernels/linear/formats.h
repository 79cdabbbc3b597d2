// How each format of weights becomes the factors of a multiply-add, with one row in each lane.
#pragma once

#include "cpu/kernels/matmul/loaders.h"
#include "cpu/kernels/subnormals.h"
#include "cpu/linear_job.h"
#include "cpu/simd/narrow_floats.h"

namespace plait::cpu::PLAIT_ISA {

using core::WeightFormat;

// kValuesPerWord is 2 for the bf16 dot product, which has the bits of two multiply-adds, the high
// half first. The other levels follow that order, and that of the decoders.
template <WeightFormat kWhich, int kValuesPerWord>
struct Format {
  static constexpr WeightFormat kFormat = kWhich;
  static constexpr int kPerWord = kValuesPerWord;
  static constexpr int kCodesPerWord = 32 / core::bits_of(kFormat);
  static constexpr bool kIsQuantised = kCodesPerWord > 2;
  static constexpr bool kMayBeTiny = kPerWord == 2 && !kIsQuantised;  // see SmallestMagnitude
  static constexpr int kRunBytes = kRun * 4 / kCodesPerWord;
  static constexpr int kStoredRunWords = kRunBytes / 4;
  static constexpr int kRunWords = kRun / kPerWord;
  static constexpr int kStepsPerWord = kRunWords / kStoredRunWords;
  // A strip is whole cache lines of each row, and has enough runs to hide each other's latency.
  static constexpr int kStripBytes = kIsQuantised ? 64 : 128;
  static constexpr int kStripRuns = kStripBytes / kRunBytes;

  // Which of a run's activations goes in each place when they are packed.
  static constexpr int source_of(int place) {
    const int within = place % kCodesPerWord;
    const bool is_high = within % 2 == kPerWord - 1;
    return place - within + within / 2 + (is_high ? kCodesPerWord / 2 : 0);
  }

  PLAIT_INLINE static auto decode(Vec word) {
    if constexpr (kFormat == WeightFormat::kFp8) {
      return decode_e4m3(word);
    } else if constexpr (kFormat == WeightFormat::kFp4) {
      return decode_e2m1(word);
    } else {
      return Decoded<1>{word};
    }
  }

  // What one of a decoded word's steps multiplies by.
  PLAIT_INLINE static Vec factors(const auto& decoded, int step) {
    if constexpr (kPerWord == 2 || kFormat == WeightFormat::kFp32) {
      return decoded.pairs[step];
    } else {
      using Half = std::conditional_t<kFormat == WeightFormat::kFp16, core::Half, core::BFloat16>;
      const Pair both = widen_even_odd(decoded.pairs[step / 2], Half{});
      return step % 2 == 0 ? both.high : both.low;
    }
  }

  PLAIT_INLINE static void add_products(Vec& sum, Vec a, Vec b) {
    if constexpr (kPerWord == 1) {
      accumulate(sum, a, b);
    } else {
      accumulate_pairs(sum, a, b);
    }
  }
};

// Activations and weights are watched apart, so each has a bound of its own.
inline constexpr int kLeastWeightExponent = -40;
inline constexpr int kLeastActivationExponent = kLeastProductExponent - kLeastWeightExponent;

}  // namespace plait::cpu::PLAIT_ISA
