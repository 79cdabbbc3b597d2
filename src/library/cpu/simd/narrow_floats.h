// Decodes 8-bit and 4-bit floats to bf16 or fp16, which hold them all exactly.
//
// A word of n codes becomes n / 2 words of two bf16, the j-th of which has code j in its low half
// and code j + n / 2 in its high one. That is the order in which shifts reach them.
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

// Puts bytes 0 and 2 of each word before all bytes 1 and 3, so that `zip_bytes` returns each to the
// word that it came from.
PLAIT_INLINE Bytes unzip_words(Vec words) {
  constexpr Bytes kEvenFirst = table_of_16([](int k) { return k % 8 * 2 + k / 8; });
  return look_up(std::bit_cast<Bytes>(words), kEvenFirst);
}

PLAIT_INLINE Bytes high_nibbles(Bytes bytes) {
  return std::bit_cast<Bytes>(std::bit_cast<Halves>(bytes) >> 4) & 15;
}

PLAIT_INLINE Decoded<4> decode_e2m1(Vec words) {
#ifdef PLAIT_HAS_HALF_TABLES
  constexpr auto kTable = table_of<Halves, uint16_t, 16>(e2m1_as_bf16);
  const auto codes = std::bit_cast<Halves>(words);
  return {look_up(kTable, codes), look_up(kTable, codes >> 4), look_up(kTable, codes >> 8),
          look_up(kTable, codes >> 12)};
#else
  constexpr Bytes kLow = table_of_16([](int code) { return e2m1_as_bf16(code); });
  constexpr Bytes kHigh = table_of_16([](int code) { return e2m1_as_bf16(code) >> 8; });
  const Bytes bytes = unzip_words(words);
  const Pair even = zip_bytes(look_up(kLow, bytes & 15), look_up(kHigh, bytes & 15));
  const Pair odd =
      zip_bytes(look_up(kLow, high_nibbles(bytes)), look_up(kHigh, high_nibbles(bytes)));
  return {even.low, odd.low, even.high, odd.high};
#endif
}

// In the order of `zip_bytes`.
PLAIT_INLINE Pair decode_and_zip_e4m3(Bytes codes) {
#ifdef __AVX512VBMI__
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
  return zip_bytes(low, high);
}

PLAIT_INLINE Decoded<2> decode_e4m3(Vec words) {
  const Pair pairs = decode_and_zip_e4m3(unzip_words(words));
  return {pairs.low, pairs.high};
}

// These two write the j-th code of each 16 bits to `to[j]`, as fp16.
PLAIT_INLINE void decode_e2m1_to_halves(Vec codes, Halves* to) {
  constexpr Bytes kHigh = table_of_16([](int code) {
    const int magnitude = code & 7;
    return (code & 8) << 4 | (magnitude < 2 ? magnitude * 0x38 : 0x38 + 2 * magnitude);
  });
  const auto bytes = std::bit_cast<Bytes>(codes);
  const auto even = std::bit_cast<Halves>(look_up(kHigh, bytes & 15));
  const auto odd = std::bit_cast<Halves>(look_up(kHigh, high_nibbles(bytes)));
  to[0] = even << 8;
  to[1] = odd << 8;
  to[2] = even & 0xff00;
  to[3] = odd & 0xff00;
}

// An e4m3 in an fp16's place is smaller by this factor, even if subnormal. Its NaN is a number.
inline constexpr float kE4m3Shrinkage = 256;

PLAIT_INLINE void decode_e4m3_to_halves(Vec codes, Halves* to) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
  const auto pairs = std::bit_cast<Halves>(codes);
  to[0] = std::bit_cast<Halves>(std::bit_cast<Shorts>(pairs << 8) >> 1) & 0xbf80;
  to[1] = std::bit_cast<Halves>(std::bit_cast<Shorts>(pairs) >> 1) & 0xbf80;
}

// Byte `index` of each word, as a power of two. 0 is subnormal, and 255 is NaN.
PLAIT_INLINE Vec decode_e8m0(Vec words, int index) {
  const auto bits = std::bit_cast<Words>(words);
  const Words exponent = (index < 3 ? bits << (23 - 8 * index) : bits >> 1) & 0x7f800000;
  const Words least = Words{} + 0x00400000;
  const auto power = std::bit_cast<Vec>(exponent > least ? exponent : least);
  return fma(power, Vec{}, power);
}

}  // namespace plait::cpu::PLAIT_ISA
