// The vector layer for 64-bit Arm. simd.h describes the contract.
#pragma once

#include <arm_neon.h>

#include "core/dtype.h"

namespace plait::cpu::PLAIT_ISA {

using Vec = float32x4_t;
struct Pair {
  Vec low, high;
};

// 24 sums, 6 weights and one input, of 32 registers.
inline constexpr int kTileTokens = 4;
inline constexpr int kTileRows = 6;

PLAIT_INLINE Vec splat(float value) { return vdupq_n_f32(value); }
PLAIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
PLAIT_INLINE void accumulate(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
PLAIT_INLINE Vec add_neighbours(Vec a, Vec b) { return vpaddq_f32(a, b); }

PLAIT_INLINE Vec load(const float* from) { return vld1q_f32(from); }
PLAIT_INLINE Vec load(const core::Half* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
}
PLAIT_INLINE Vec load(const core::BFloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
}

// Arm cores notice long runs of whole-line stores and bypass the cache by themselves.
template <bool kBypassCache>
PLAIT_INLINE void store(float* to, Pair pair) {
  vst1q_f32(to, pair.low);
  vst1q_f32(to + 4, pair.high);
}

template <bool kBypassCache>
PLAIT_INLINE void store(core::Half* to, Pair pair) {
  vst1q_u16(&to->bits, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(pair.low), pair.high)));
}

// The method of avx2.h, which explains it.
template <bool kBypassCache>
PLAIT_INLINE void store(core::BFloat16* to, Pair pair) {
  const uint16x8_t low = vreinterpretq_u16_f32(pair.low);
  const uint16x8_t high = vreinterpretq_u16_f32(pair.high);
  const uint16x8_t dropped = vuzp1q_u16(low, high);
  const uint16x8_t kept = vuzp2q_u16(low, high);
  const uint16x8_t one = vdupq_n_u16(1);
  const uint16x8_t carry = vshrq_n_u16(vqsubq_u16(dropped | (kept & one), one), 15);
  const int16x8_t guarded = vminq_s16(vreinterpretq_s16_u16(kept), vdupq_n_s16(0x7ffe));
  vst1q_u16(&to->bits, vqaddq_u16(vreinterpretq_u16_s16(guarded), carry));
}

PLAIT_INLINE Pair widen_even_odd(Vec bits, core::BFloat16 /*type*/) {
  const uint32x4_t both = vreinterpretq_u32_f32(bits);
  return {vreinterpretq_f32_u32(both << 16), vreinterpretq_f32_u32(both & 0xffff0000)};
}

PLAIT_INLINE Pair widen_even_odd(Vec bits, core::Half /*type*/) {
  const uint32x4_t both = vreinterpretq_u32_f32(bits);
  return {vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(both))),
          vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(both, 16)))};
}

PLAIT_INLINE Pair interleave(Vec a, Vec b) { return {vzip1q_f32(a, b), vzip2q_f32(a, b)}; }

using Bytes = uint8x16_t;

PLAIT_INLINE Bytes look_up(Bytes table, Bytes indices) { return vqtbl1q_u8(table, indices & 0x8f); }

PLAIT_INLINE Pair zip_bytes(Bytes a, Bytes b) {
  return {vreinterpretq_f32_u8(vzip1q_u8(a, b)), vreinterpretq_f32_u8(vzip2q_u8(a, b))};
}

PLAIT_INLINE void finish_bypassing() {}

}  // namespace plait::cpu::PLAIT_ISA
