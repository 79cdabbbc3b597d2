// The terms of a softmax, and their total.
#pragma once

#include <cfloat>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

// Of terms from 0 to 1, which zeros pad to a whole vector. Each is rounded to a multiple of 2^-32,
// two million of which add up exactly, and so in any order.
inline double exact_sum(const float* terms, int64_t count) {
  using Doubles = double __attribute__((vector_size(sizeof(Vec))));
  Doubles sums[2] = {};
  for (const float* const end = terms + count; terms < end;) {
    PLAIT_UNROLL
    for (Doubles& sum : sums) {
      Doubles wide;
      PLAIT_UNROLL
      for (int k = 0; k < kLanes / 2; ++k) wide[k] = *terms++;
      sum += (wide + 0x1p20) - 0x1p20;
    }
  }
  double total = 0;
  for (int k = 0; k < kLanes / 2; ++k) total += sums[0][k] + sums[1][k];
  return total;
}

inline Softmax exponentiate(const float* logits, int64_t count, float scale, float* terms) {
  const int64_t whole = count / kLanes * kLanes;
  Vec tail = splat(-INFINITY);
  for (int64_t k = whole; k < count; ++k) tail[k - whole] = logits[k];
  Vec largest = maximum(tail, splat(-FLT_MAX));
  for (int64_t k = 0; k < whole; k += kLanes) largest = maximum(load(logits + k), largest);
  float top = largest[0];
  for (int lane = 1; lane < kLanes; ++lane) top = largest[lane] > top ? largest[lane] : top;
  const auto term_of = [=](Vec some) PLAIT_INLINE_LAMBDA {
    return exp_of_negative((some - splat(top)) * splat(scale));
  };
#pragma GCC unroll 2
  for (int64_t k = 0; k < whole; k += kLanes) store_one(terms + k, term_of(load(logits + k)));
  if (whole < count) store_one(terms + whole, term_of(tail));
  return {top, exact_sum(terms, count)};
}

}  // namespace plait::cpu::PLAIT_ISA
