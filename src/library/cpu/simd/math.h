// The few functions beyond arithmetic that the kernels need.
#pragma once

#include <bit>
#include <cstdint>

#include "cpu/simd/simd.h"

#define PLAIT_LANES plait::cpu::PLAIT_ISA
#define PLAIT_LANES_INLINE PLAIT_INLINE

namespace plait::cpu::PLAIT_ISA {

PLAIT_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }
PLAIT_INLINE Vec reciprocal(Vec x) { return splat(1) / x; }

// e^x for x <= 0, to about 2e-7 of the result. Zero where the result would be subnormal.
PLAIT_INLINE Vec exp_of_negative(Vec x) {
  using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the low bits.
  const Vec rounder = splat(0x1.8p23F);
  const Vec shifted = fma(x, splat(0x1.715476p0F), rounder);  // log2(e)
  const Vec power = shifted - rounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const Vec rest = fma(power, splat(-0x1.7f7d1cp-20F), fma(power, splat(-0x1.62e4p-1F), x));
  constexpr float kTaylor[] = {1 / 720.F, 1 / 120.F, 1 / 24.F, 1 / 6.F, 1 / 2.F, 1.F, 1.F};
  Vec series = splat(1 / 5040.F);
  for (const float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  const Vec two_to_power = std::bit_cast<Vec>((std::bit_cast<Bits>(shifted) + 127) << 23);
  return x < splat(-87.F) ? Vec{} : series * two_to_power;
}

PLAIT_INLINE Vec sigmoid(Vec x) {
  const Vec tail = exp_of_negative(x < Vec{} ? x : -x);
  return (x < Vec{} ? tail : splat(1)) / (splat(1) + tail);
}

}  // namespace plait::cpu::PLAIT_ISA

#include "lanes/rms.h"
