// The vector layer for AVX-512 (F, BW, DQ, VL), with or without its bf16 instructions. simd.h
// describes the contract.
#pragma once

#include <immintrin.h>

#include "core/dtype.h"

namespace plait::cpu::PLAIT_ISA {

using Vec = __m512;
struct Pair {
  Vec low, high;
};

// 24 sums, 6 weights and one input, of 32 registers.
inline constexpr int kTileTokens = 4;
inline constexpr int kTileRows = 6;

PLAIT_INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
PLAIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
PLAIT_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

PLAIT_INLINE Vec add_neighbours(Vec a, Vec b) {
  const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const __m512i odd = _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
  return _mm512_permutex2var_ps(a, even, b) + _mm512_permutex2var_ps(a, odd, b);
}

PLAIT_INLINE __m256i load_half_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

PLAIT_INLINE Vec load(const float* from) { return _mm512_loadu_ps(from); }
PLAIT_INLINE Vec load(const core::Half* from) { return _mm512_cvtph_ps(load_half_vector(from)); }
PLAIT_INLINE Vec load(const core::BFloat16* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_half_vector(from)), 16));
}

template <bool kBypassCache>
PLAIT_INLINE void store_bits(void* to, __m512i bits) {
  if constexpr (kBypassCache) {
    _mm512_stream_si512(static_cast<__m512i*>(to), bits);
  } else {
    _mm512_storeu_si512(to, bits);
  }
}

template <bool kBypassCache>
PLAIT_INLINE void store(float* to, Pair pair) {
  store_bits<kBypassCache>(to, _mm512_castps_si512(pair.low));
  store_bits<kBypassCache>(to + 16, _mm512_castps_si512(pair.high));
}

template <bool kBypassCache>
PLAIT_INLINE void store(core::Half* to, Pair pair) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(pair.low, 0));
  store_bits<kBypassCache>(to, _mm512_inserti64x4(low, _mm512_cvtps_ph(pair.high, 0), 1));
}

// The method of avx2.h, which explains it, on 32 values.
PLAIT_INLINE __m512i round_halves(__m512i kept, __m512i dropped) {
  const __m512i one = _mm512_set1_epi16(1);
  const __mmask32 carries =
      _mm512_cmpgt_epu16_mask(dropped | (kept & one), _mm512_set1_epi16(-0x8000));
  const __m512i guarded = _mm512_min_epi16(kept, _mm512_set1_epi16(0x7ffe));
  return _mm512_mask_adds_epu16(guarded, carries, guarded, one);
}

template <bool kBypassCache>
PLAIT_INLINE void store(core::BFloat16* to, Pair pair) {
  const __m512i separate = _mm512_set4_epi64(0x0f0e0b0a07060302, 0x0d0c090805040100,
                                             0x0f0e0b0a07060302, 0x0d0c090805040100);
  const __m512i low = _mm512_shuffle_epi8(_mm512_castps_si512(pair.low), separate);
  const __m512i high = _mm512_shuffle_epi8(_mm512_castps_si512(pair.high), separate);
  const __m512i dropped =
      _mm512_permutex2var_epi64(low, _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14), high);
  const __m512i kept =
      _mm512_permutex2var_epi64(low, _mm512_setr_epi64(1, 3, 5, 7, 9, 11, 13, 15), high);
  store_bits<kBypassCache>(to, round_halves(kept, dropped));
}

#define PLAIT_HAS_MASKS

PLAIT_INLINE __mmask32 halves_below(int64_t bytes) {
  return bytes >= 64 ? ~0U : bytes <= 0 ? 0 : (1U << bytes / 2) - 1;
}

template <size_t kElementBytes>
PLAIT_INLINE Vec load_bytes(const void* from, int64_t count) {
  return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(halves_below(count), from));
}

template <size_t kElementBytes>
PLAIT_INLINE void store_bytes(void* to, Vec bits, int64_t count) {
  _mm512_mask_storeu_epi16(to, halves_below(count), _mm512_castps_si512(bits));
}

PLAIT_INLINE Pair widen_even_odd(Vec bits, core::BFloat16 /*type*/) {
  const __m512i both = _mm512_castps_si512(bits);
  return {_mm512_castsi512_ps(_mm512_slli_epi32(both, 16)),
          _mm512_castsi512_ps(both & _mm512_set1_epi32(-0x10000))};
}

PLAIT_INLINE Pair widen_even_odd(Vec bits, core::Half /*type*/) {
  const __m512i both = _mm512_castps_si512(bits);
  return {_mm512_cvtph_ps(_mm512_cvtepi32_epi16(both)),
          _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_srli_epi32(both, 16)))};
}

#define PLAIT_HAS_EVEN_ODD

PLAIT_INLINE Pair load_even_odd(const core::BFloat16* from) {
  Vec bits = _mm512_loadu_ps(from);
  asm("" : "+v"(bits));  // or each half would load it again
  return widen_even_odd(bits, core::BFloat16{});
}

template <bool kBypassCache>
PLAIT_INLINE void store_even_odd(core::BFloat16* to, Pair pair) {
  constexpr __mmask64 kLowHalves = 0x3333333333333333;
  const __m512i swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
  const __m512i even = _mm512_castps_si512(pair.low);
  const __m512i odd = _mm512_castps_si512(pair.high);
  store_bits<kBypassCache>(to,
                           round_halves(_mm512_mask_shuffle_epi8(odd, kLowHalves, even, swap),
                                        _mm512_mask_shuffle_epi8(even, ~kLowHalves, odd, swap)));
}

#define PLAIT_HAS_TRANSPOSE

// Whole cache lines, as sixteen rows often compete for one set of eight.
inline constexpr int kTransposedWords = 16;

// The load unit crosses the halves of a vector, which leaves three shuffles for each.
template <class Row, class Visit>
PLAIT_INLINE void for_each_transposed(const Row& row, const Visit& visit) {
  Vec halves[2][8];  // of rows i and i + 4
  PLAIT_UNROLL
  for (int k = 0; k < 16; ++k) {
    const int i = k / 8 * 8 + k / 2 % 4;
    const auto half = [&](int of) PLAIT_INLINE_LAMBDA {
      return _mm256_loadu_ps(reinterpret_cast<const float*>(row(of)) + k % 2 * 8);
    };
    halves[k % 2][k / 2] = _mm512_insertf32x8(_mm512_castps256_ps512(half(i)), half(i + 4), 1);
  }
  PLAIT_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Vec* const half = halves[quarter / 2];
    Vec in[4];  // of rows i, i + 4, i + 8 and i + 12
    PLAIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      in[i] = quarter % 2 == 0 ? _mm512_shuffle_f32x4(half[i], half[i + 4], 0x88)
                               : _mm512_shuffle_f32x4(half[i], half[i + 4], 0xdd);
    }
    const Pair front = {_mm512_unpacklo_ps(in[0], in[1]), _mm512_unpacklo_ps(in[2], in[3])};
    const Pair back = {_mm512_unpackhi_ps(in[0], in[1]), _mm512_unpackhi_ps(in[2], in[3])};
    visit(4 * quarter, _mm512_shuffle_ps(front.low, front.high, 0x44));
    visit(4 * quarter + 1, _mm512_shuffle_ps(front.low, front.high, 0xee));
    visit(4 * quarter + 2, _mm512_shuffle_ps(back.low, back.high, 0x44));
    visit(4 * quarter + 3, _mm512_shuffle_ps(back.low, back.high, 0xee));
  }
}

#ifdef __AVX512BF16__
#define PLAIT_HAS_PAIRS

// These take values that were widened from bf16, so nothing is rounded.
PLAIT_INLINE Vec as_pairs(Vec even, Vec odd) {
  return _mm512_castsi512_ps(_mm512_srli_epi32(_mm512_castps_si512(even), 16) |
                             _mm512_castps_si512(odd));
}

PLAIT_INLINE void store_one(core::BFloat16* to, Vec values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_castps_si512(values), 16)));
}

// Subnormal values count as zero.
PLAIT_INLINE void accumulate_pairs(Vec& sum, Vec a, Vec b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

PLAIT_INLINE bool is_any(auto comparison) {
  return _mm512_movepi8_mask(reinterpret_cast<__m512i>(comparison)) != 0;
}

#endif

using Bytes = uint8_t __attribute__((vector_size(64)));

PLAIT_INLINE __m512i bits_in(auto vector) { return reinterpret_cast<__m512i>(vector); }

PLAIT_INLINE Bytes look_up(Bytes table, Bytes indices) {
  return reinterpret_cast<Bytes>(_mm512_shuffle_epi8(bits_in(table), bits_in(indices)));
}

PLAIT_INLINE Pair zip_bytes(Bytes a, Bytes b) {
  return {_mm512_castsi512_ps(_mm512_unpacklo_epi8(bits_in(a), bits_in(b))),
          _mm512_castsi512_ps(_mm512_unpackhi_epi8(bits_in(a), bits_in(b)))};
}

#define PLAIT_HAS_WIDE_TABLES

using Halves = uint16_t __attribute__((vector_size(64)));

PLAIT_INLINE Vec look_up(Halves table, Halves indices) {
  return _mm512_castsi512_ps(_mm512_permutexvar_epi16(bits_in(indices), bits_in(table)));
}

using Words = uint32_t __attribute__((vector_size(64)));

PLAIT_INLINE Vec look_up(Vec table, Words indices) {
  return _mm512_permutexvar_ps(bits_in(indices), table);
}

#ifdef __AVX512VBMI__
#define PLAIT_HAS_BYTE_TABLES

PLAIT_INLINE Bytes look_up(Bytes first, Bytes second, Bytes indices) {
  return reinterpret_cast<Bytes>(
      _mm512_permutex2var_epi8(bits_in(first), bits_in(indices), bits_in(second)));
}
#endif

PLAIT_INLINE void finish_bypassing() { _mm_sfence(); }

}  // namespace plait::cpu::PLAIT_ISA
