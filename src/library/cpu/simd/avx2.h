// The vector layer for AVX2 with FMA and F16C. simd.h describes the contract.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "core/dtype.h"

namespace plait::cpu::PLAIT_ISA {

using Vec = __m256;
struct Pair {
  Vec low, high;
};

// 12 sums, 3 weights and one input fill the 16 registers.
inline constexpr int kTileTokens = 4;
inline constexpr int kTileRows = 3;

PLAIT_INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
PLAIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
PLAIT_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

// Instructions that work within 128-bit halves leave the quarters as a0 b0 a1 b1.
PLAIT_INLINE __m256i order_quarters(__m256i mixed) { return _mm256_permute4x64_epi64(mixed, 0xd8); }

PLAIT_INLINE Vec add_neighbours(Vec a, Vec b) {
  const Vec sums = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  return _mm256_castsi256_ps(order_quarters(_mm256_castps_si256(sums)));
}

PLAIT_INLINE Vec load(const float* from) { return _mm256_loadu_ps(from); }

PLAIT_INLINE Vec load(const core::Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// The load unit broadcasts for free, which leaves one shuffle in place of a widening and a shift.
PLAIT_INLINE Vec load(const core::BFloat16* from) {
  const __m256i both =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  const __m256i to_high_halves = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                                   0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(both, to_high_halves));
}

template <bool kBypassCache>
PLAIT_INLINE void store_bits(void* to, __m256i bits) {
  if constexpr (kBypassCache) {
    _mm256_stream_si256(static_cast<__m256i*>(to), bits);
  } else {
    _mm256_storeu_si256(static_cast<__m256i*>(to), bits);
  }
}

template <bool kBypassCache>
PLAIT_INLINE void store(float* to, Pair pair) {
  store_bits<kBypassCache>(to, _mm256_castps_si256(pair.low));
  store_bits<kBypassCache>(to + 8, _mm256_castps_si256(pair.high));
}

template <bool kBypassCache>
PLAIT_INLINE void store(core::Half* to, Pair pair) {
  store_bits<kBypassCache>(
      to, _mm256_setr_m128i(_mm256_cvtps_ph(pair.low, 0), _mm256_cvtps_ph(pair.high, 0)));
}

// A byte shuffle that puts the words' low halves before their high ones, in each half of a vector.
PLAIT_INLINE __m256i separate_halves() {
  return _mm256_setr_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302, 0x0d0c090805040100,
                            0x0f0e0b0a07060302);
}

// Rounds sixteen values to bf16 at once, given the halves to keep and those to drop.
PLAIT_INLINE __m256i round_halves(__m256i kept, __m256i dropped) {
  // Round up past the half-way point 0x8000. An odd `kept` tips a tie over it.
  const __m256i one = _mm256_set1_epi16(1);
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(dropped | (kept & one), one), 15);
  // The NaNs 0x7fff and 0xffff must not wrap: the minimum guards one, saturation the other.
  return _mm256_adds_epu16(_mm256_min_epi16(kept, _mm256_set1_epi16(0x7ffe)), carry);
}

template <bool kBypassCache>
PLAIT_INLINE void store(core::BFloat16* to, Pair pair) {
  const __m256i separate = separate_halves();
  const __m256i low = _mm256_shuffle_epi8(_mm256_castps_si256(pair.low), separate);
  const __m256i high = _mm256_shuffle_epi8(_mm256_castps_si256(pair.high), separate);
  store_bits<kBypassCache>(to, order_quarters(round_halves(_mm256_unpackhi_epi64(low, high),
                                                           _mm256_unpacklo_epi64(low, high))));
}

#define PLAIT_HAS_MASKS

// Masks cover whole words. The half of one that may follow them goes by itself.
PLAIT_INLINE __m256i words_within(int64_t bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(bytes)),
                            _mm256_setr_epi32(3, 7, 11, 15, 19, 23, 27, 31));
}

template <size_t kElementBytes>
PLAIT_INLINE Vec load_bytes(const void* from, int64_t count) {
  __m256i bits = _mm256_maskload_epi32(static_cast<const int*>(from), words_within(count));
  if (kElementBytes == 2 && count % 4 != 0) {
    uint16_t last;
    std::memcpy(&last, static_cast<const char*>(from) + count - 2, 2);
    bits |= _mm256_set1_epi32(last) & (words_within(count + 2) ^ words_within(count));
  }
  return _mm256_castsi256_ps(bits);
}

// AMD's masked stores are slower than plain ones of each size in turn.
template <size_t kElementBytes>
PLAIT_INLINE void store_bytes(void* to, Vec bits, int64_t count) {
  if (count >= 32) return _mm256_storeu_ps(static_cast<float*>(to), bits);
  const auto* from = reinterpret_cast<const char*>(&bits);
  auto* next = static_cast<char*>(to);
  PLAIT_UNROLL
  for (size_t size = 16; size >= kElementBytes; size /= 2) {
    if ((count & size) == 0) continue;
    std::memcpy(next, from, size);
    from += size;
    next += size;
  }
}

PLAIT_INLINE Pair widen_even_odd(Vec bits, core::BFloat16 /*type*/) {
  const __m256i both = _mm256_castps_si256(bits);
  return {_mm256_castsi256_ps(_mm256_slli_epi32(both, 16)),
          _mm256_castsi256_ps(both & _mm256_set1_epi32(-0x10000))};
}

PLAIT_INLINE Pair widen_even_odd(Vec bits, core::Half /*type*/) {
  const __m256i apart =
      order_quarters(_mm256_shuffle_epi8(_mm256_castps_si256(bits), separate_halves()));
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(apart)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(apart, 1))};
}

#define PLAIT_HAS_TRANSPOSE

inline constexpr int kTransposedWords = 4;

// The load unit crosses the halves of a vector for free, which leaves two shuffles for each.
template <class Row, class Visit>
PLAIT_INLINE void for_each_transposed(const Row& row, const Visit& visit) {
  const auto two = [&](int i) PLAIT_INLINE_LAMBDA {
    return _mm256_loadu2_m128(reinterpret_cast<const float*>(row(i + 4)),
                              reinterpret_cast<const float*>(row(i)));
  };
  const Vec in[] = {two(0), two(1), two(2), two(3)};
  const Pair front = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpacklo_ps(in[2], in[3])};
  const Pair back = {_mm256_unpackhi_ps(in[0], in[1]), _mm256_unpackhi_ps(in[2], in[3])};
  visit(0, _mm256_shuffle_ps(front.low, front.high, 0x44));
  visit(1, _mm256_shuffle_ps(front.low, front.high, 0xee));
  visit(2, _mm256_shuffle_ps(back.low, back.high, 0x44));
  visit(3, _mm256_shuffle_ps(back.low, back.high, 0xee));
}

#define PLAIT_HAS_EVEN_ODD

PLAIT_INLINE Pair load_even_odd(const core::BFloat16* from) {
  const __m256i both = _mm256_lddqu_si256(reinterpret_cast<const __m256i*>(from));
  return widen_even_odd(_mm256_castsi256_ps(both), core::BFloat16{});
}

template <bool kBypassCache>
PLAIT_INLINE void store_even_odd(core::BFloat16* to, Pair pair) {
  const __m256i even = _mm256_castps_si256(pair.low);
  const __m256i odd = _mm256_castps_si256(pair.high);
  store_bits<kBypassCache>(
      to, round_halves(_mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xaa),
                       _mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), 0xaa)));
}

using Bytes = uint8_t __attribute__((vector_size(32)));

PLAIT_INLINE __m256i bits_in(auto vector) { return reinterpret_cast<__m256i>(vector); }

PLAIT_INLINE Bytes look_up(Bytes table, Bytes indices) {
  return reinterpret_cast<Bytes>(_mm256_shuffle_epi8(bits_in(table), bits_in(indices)));
}

PLAIT_INLINE Pair zip_bytes(Bytes a, Bytes b) {
  return {_mm256_castsi256_ps(_mm256_unpacklo_epi8(bits_in(a), bits_in(b))),
          _mm256_castsi256_ps(_mm256_unpackhi_epi8(bits_in(a), bits_in(b)))};
}

#define PLAIT_HAS_SIGNED_BYTES

// The multiplier does the low bytes in one instruction, and on other ports than the shifter.
template <int kShift>
PLAIT_INLINE Pair widen_signed_bytes(Vec bytes) {
  const __m256i low = _mm256_maddubs_epi16(_mm256_set1_epi16(1 << kShift), bits_in(bytes));
  return {_mm256_castsi256_ps(low),
          _mm256_castsi256_ps(_mm256_srai_epi16(bits_in(bytes), 8 - kShift))};
}

PLAIT_INLINE bool is_any(auto comparison) { return _mm256_movemask_epi8(bits_in(comparison)) != 0; }

PLAIT_INLINE void finish_bypassing() { _mm_sfence(); }

}  // namespace plait::cpu::PLAIT_ISA
