// Activation functions. A row's tail runs the same code as its middle, so an element's bits do not
// depend on where it lies.
#pragma once

#include "cpu/jobs.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

// log(1 + x) for x from 0 to 1, as twice the inverse hyperbolic tangent of x / (2 + x).
PLAIT_INLINE Vec log_one_plus(Vec x) {
  const Vec ratio = x / (splat(2) + x);
  Vec series = {};
  PLAIT_UNROLL
  for (int odd = 15; odd > 0; odd -= 2)
    series = fma(series, ratio * ratio, splat(2.0F / static_cast<float>(odd)));
  return series * ratio;
}

template <plait_activation_function kFunction>
PLAIT_INLINE Vec activated(Vec x) {
  if constexpr (kFunction == PLAIT_SIGMOID) {
    return sigmoid(x);
  } else if constexpr (kFunction == PLAIT_SILU) {
    return x * sigmoid(x);
  } else if constexpr (kFunction == PLAIT_GELU_TANH) {
    return x * sigmoid(x * fma(x * x, splat(0.0713548163F), splat(1.5957691216F)));
  } else if constexpr (kFunction == PLAIT_SOFTPLUS) {
    return maximum(Vec{}, x) + log_one_plus(exp_of_negative(x < Vec{} ? x : -x));
  } else {
    // The square root is in range wherever the result is.
    const Vec root = exp_of_negative(x > splat(100) ? splat(50) : x * splat(0.5F));
    return root * root;
  }
}

template <plait_activation_function kFunction = PLAIT_EXP>
void activate(const Rows& x, const Rows& out, plait_activation_function function, Range tokens,
              Range columns) {
  if constexpr (kFunction > PLAIT_SIGMOID) {
    if (function < kFunction)
      return activate<static_cast<plait_activation_function>(kFunction - 1)>(x, out, function,
                                                                             tokens, columns);
  }
  core::with_type(x.dtype, [&]<class T>() {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const T* const from = x.at<T>(token);
      T* const to = out.at<T>(token);
      for_each_pair(columns, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
        const Pair values = access.read(from + column);
        access.write(to + column,
                     {activated<kFunction>(values.low), activated<kFunction>(values.high)});
      });
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
