// Decodes 8-bit and 4-bit floats to bf16, which holds them all exactly.
//
// Each four codes of a word become two pairs of bf16: codes 0 and 2, and then 1 and 3, with the
// first in the high half. That is the order in which the bf16 dot product adds them.
#pragma once

#include <bit>
#include <utility>

#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));

template <int kCount>
struct Decoded {
  Vec pairs[kCount];
};

constexpr uint16_t e2m1_as_bf16(int code) {
  const int magnitude = code & 7;
  return (code & 8) << 12 | (magnitude < 2 ? magnitude * 0x3f00 : 0x3f00 + (magnitude << 6));
}

// As if it had no subnormals and no NaN.
constexpr uint16_t normal_e4m3_as_bf16(int code) {
  return (code & 0x80) << 8 | (((code & 0x7f) << 4) + (120 << 7));
}

constexpr uint16_t e4m3_as_bf16(int code) {
  const int magnitude = code & 0x7f;
  if (magnitude >= 8 && magnitude < 0x7f) return normal_e4m3_as_bf16(code);
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F) >> 16;
  return (code & 0x80) << 8 | (magnitude == 0x7f ? 0x7fc0 : subnormal);
}

// A vector of entry(k % kPeriod) for each element k.
template <class Vector, class Element, int kPeriod>
constexpr Vector table_of(const auto& entry) {
  return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return Vector{static_cast<Element>(entry(kIndices % kPeriod))...};
  }(std::make_index_sequence<sizeof(Vector) / sizeof(Element)>{});
}

constexpr Bytes table_of_16(const auto& entry) { return table_of<Bytes, uint8_t, 16>(entry); }

// Reorders bytes so that `zip_bytes` returns each to the word that it came from: the bytes kFirst
// and kFirst - kStep to its low result, and the other two, in the same way, to its high one.
template <int kFirst, int kStep>
PLAIT_INLINE Bytes unzip_words(Vec words) {
  constexpr Bytes kOrder = table_of_16(
      [](int k) { return k % 8 / 2 * 4 + kFirst - k % 2 * kStep + k / 8 * (3 - kStep); });
  return look_up(std::bit_cast<Bytes>(words), kOrder);
}

PLAIT_INLINE Bytes high_nibbles(Bytes bytes) {
  return std::bit_cast<Bytes>(std::bit_cast<Halves>(bytes) >> 4) & 15;
}

#ifdef PLAIT_HAS_WIDE_TABLES

inline constexpr bool kHasWordTables = true;

// Code `index` of each word, as fp32.
PLAIT_INLINE Vec decode_one_e2m1(Vec words, int index) {
  constexpr auto kTable =
      table_of<Words, uint32_t, 16>([](int code) { return uint32_t{e2m1_as_bf16(code)} << 16; });
  return look_up(std::bit_cast<Vec>(kTable), std::bit_cast<Words>(words) >> 4 * index);
}

PLAIT_INLINE Decoded<4> decode_e2m1(Vec words) {
  constexpr auto kTable = table_of<Halves, uint16_t, 16>(e2m1_as_bf16);
  // A word's low half gets bytes 1 and 3, and its high half bytes 0 and 2.
  constexpr Bytes kOrder = table_of_16([](int k) { return k / 4 * 4 + k % 2 * 2 + 1 - k % 4 / 2; });
  const auto codes = std::bit_cast<Halves>(look_up(std::bit_cast<Bytes>(words), kOrder));
  return {look_up(kTable, codes), look_up(kTable, codes >> 4), look_up(kTable, codes >> 8),
          look_up(kTable, codes >> 12)};
}

#else

inline constexpr bool kHasWordTables = false;
Vec decode_one_e2m1(Vec words, int index);

PLAIT_INLINE Decoded<4> decode_e2m1(Vec words) {
  constexpr Bytes kLow = table_of_16([](int code) { return e2m1_as_bf16(code); });
  constexpr Bytes kHigh = table_of_16([](int code) { return e2m1_as_bf16(code) >> 8; });
  const Bytes bytes = unzip_words<1, 1>(words);
  const Pair even = zip_bytes(look_up(kLow, bytes & 15), look_up(kHigh, bytes & 15));
  const Pair odd =
      zip_bytes(look_up(kLow, high_nibbles(bytes)), look_up(kHigh, high_nibbles(bytes)));
  return {even.low, odd.low, even.high, odd.high};
}

#endif

PLAIT_INLINE Decoded<2> decode_e4m3(Vec words) {
  const Bytes codes = unzip_words<2, 2>(words);
#ifdef PLAIT_HAS_BYTE_TABLES
  constexpr auto kQuarter = [](int first, int shift) {
    return table_of<Bytes, uint8_t, 64>([=](int k) { return e4m3_as_bf16(first + k) >> shift; });
  };
  const Bytes low = look_up(kQuarter(0, 0), kQuarter(64, 0), codes);
  const Bytes high = look_up(kQuarter(0, 8), kQuarter(64, 8), codes) | (codes & 0x80);
#else
  // Adding one makes neighbours of the NaN and the subnormals, and tables correct those.
  constexpr auto kCorrection = [](int shift) {
    return table_of_16([=](int k) {
      const int code = (k + 0x7f) & 0x7f;
      return (e4m3_as_bf16(code) >> shift) - (normal_e4m3_as_bf16(code) >> shift);
    });
  };
  constexpr Bytes kHigh = table_of_16([](int k) { return normal_e4m3_as_bf16(k << 4) >> 8; });
  const Bytes unusual = ((codes + 1) & 0x7f) + 0x70;
  const Bytes low = (std::bit_cast<Bytes>(std::bit_cast<Halves>(codes) << 4) & 0xf0) +
                    look_up(kCorrection(0), unusual);
  const Bytes high = look_up(kHigh, high_nibbles(codes)) + look_up(kCorrection(8), unusual);
#endif
  const Pair pairs = zip_bytes(low, high);
  return {pairs.low, pairs.high};
}

// Byte `index` of each word, as a power of two. 0 is subnormal, and 255 is NaN.
PLAIT_INLINE Vec decode_e8m0(Vec words, int64_t index) {
  const Words exponent = std::bit_cast<Words>(words) >> 8 * index << 23 & 0x7f800000;
  const Words least = Words{} + 0x00400000;
  const auto power = std::bit_cast<Vec>(exponent > least ? exponent : least);
  return fma(power, Vec{}, power);
}

}  // namespace plait::cpu::PLAIT_ISA
