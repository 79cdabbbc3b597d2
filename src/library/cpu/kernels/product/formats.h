// How a tile reads a cell of weights, and turns its words into the factors of each step.
//
// A step multiplies by one word of x: one fp32 value, or a pair of bf16. The steps of a run belong
// to its even and its odd sum in turn. So pair 2q + c has columns 4q + c and 4q + c + 2, the first
// in its high half.
#pragma once

#include "cpu/product_job.h"
#include "cpu/simd/narrow_floats.h"

namespace plait::cpu::PLAIT_ISA {

PLAIT_INLINE Vec load_words(const std::byte* from) {
  return load(reinterpret_cast<const float*>(from));
}

// A packed cell. If it has bf16 and is read in pairs, it must have been decoded into their order.
template <WeightFormat kFormat, int kValues = 1, bool kQuads = sums_whole_quads(kFormat)>
struct PackedCell {
  static constexpr WeightFormat kWeightFormat = kFormat;
  static constexpr int kValuesPerWord = kValues;
  static constexpr int kRunWords = run_bytes(kFormat) / 4;
  static constexpr int kStepsPerWord = kRun / kValuesPerWord / kRunWords;
  static constexpr bool kIsQuantised = core::bits_of(kFormat) <= 8;
  static constexpr bool kIsPacked = true;
  static constexpr bool kSumsQuads = kQuads;
  static constexpr bool kIsLowered = false;  // see subnormal_unit.h

  PLAIT_INLINE static int64_t offset_of(int64_t column) {
    return offset_in_cell(column, kRunWords);
  }
  PLAIT_INLINE static int64_t word_stride(int64_t /*line_stride*/) { return kLineBytes; }

  // The work that a word's steps share.
  PLAIT_INLINE static auto decode(const std::byte* from) {
    const Vec words = load_words(from);
    if constexpr (kFormat == WeightFormat::kFp8) {
      return decode_e4m3(words);
    } else if constexpr (kFormat == WeightFormat::kFp4 && (kValues == 2 || !kHasWordTables)) {
      return decode_e2m1(words);
    } else {
      return words;
    }
  }

  PLAIT_INLINE static Vec factors(const auto& decoded, int step) {
    if constexpr (kStepsPerWord == 1) {
      return decoded;
    } else if constexpr (kValuesPerWord == 2) {
      return decoded.pairs[step];
    } else if constexpr (kFormat == WeightFormat::kFp4 && kHasWordTables) {
      return decode_one_e2m1(decoded, step);
    } else if constexpr (kIsQuantised) {
      const Pair two = widen_even_odd(decoded.pairs[step / 4 * 2 + step % 2], core::BFloat16{});
      return step % 4 < 2 ? two.high : two.low;
    } else {
      using Half = std::conditional_t<kFormat == WeightFormat::kFp16, core::Half, core::BFloat16>;
      const Pair two = widen_even_odd(decoded, Half{});
      return step == 0 ? two.low : two.high;
    }
  }
};

// A cell of a weight that is stored along N, which is read where it lies.
template <class T>
struct StoredCell {
  static constexpr int kValuesPerWord = 1;
  static constexpr int kRunWords = kRun;
  static constexpr int kStepsPerWord = 1;
  static constexpr bool kIsQuantised = false;
  static constexpr bool kIsPacked = false;
  static constexpr bool kIsLowered = false;
  static constexpr bool kSumsQuads = !std::is_same_v<T, core::BFloat16>;

  PLAIT_INLINE static int64_t offset_of(int64_t column) { return column * sizeof(T); }
  PLAIT_INLINE static int64_t word_stride(int64_t line_stride) { return line_stride; }
  PLAIT_INLINE static Vec decode(const std::byte* from) {
    return load(reinterpret_cast<const T*>(from));
  }
  PLAIT_INLINE static Vec factors(Vec decoded, int /*step*/) { return decoded; }
};

// Calls body<kFormat>() for a format that is known only at run time.
PLAIT_INLINE void with_format(WeightFormat format, const auto& body) {
  using enum WeightFormat;
  switch (format) {
    case kFp32:
      return body.template operator()<kFp32>();
    case kFp16:
      return body.template operator()<kFp16>();
    case kBf16:
      return body.template operator()<kBf16>();
    case kFp8:
      return body.template operator()<kFp8>();
    case kFp4:
      return body.template operator()<kFp4>();
  }
}

}  // namespace plait::cpu::PLAIT_ISA
