// exp, log, sine and cosine from plain arithmetic on doubles. libm's results differ between
// machines in their last bit, and these do not.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace plait::runtime::series {

// For a positive, finite x. It is twice the inverse hyperbolic tangent of (x - 1) / (x + 1).
inline double log(double x) {
  int exponent = 0;
  double fraction = std::frexp(x, &exponent);
  if (fraction < std::numbers::sqrt2 / 2) fraction *= 2, --exponent;
  const double ratio = (fraction - 1) / (fraction + 1);
  double sum = 0;
  for (int odd = 23; odd > 0; odd -= 2) sum = sum * (ratio * ratio) + 2.0 / odd;
  return sum * ratio + exponent * std::numbers::ln2;
}

// For x within 700 of zero.
inline double exp(double x) {
  const double power = std::floor(x / std::numbers::ln2 + 0.5);
  const double rest = x - power * std::numbers::ln2;
  double sum = 1;
  for (int k = 15; k > 0; --k) sum = 1 + sum * rest / k;
  return std::ldexp(sum, static_cast<int>(power));
}

struct Turn {
  double cosine, sine;
};

// For an angle from 0 to 2^22, to about 1e-11.
inline Turn turn(double angle) {
  // A quarter turn in two parts, the first short enough for an exact product.
  constexpr double kHigh = 0x1.921fb54p0, kLow = 0x1.10b4611a62633p-30;
  const auto quarters = static_cast<int64_t>(angle * (4 / std::numbers::pi) + 1) / 2;
  const auto whole = static_cast<double>(quarters);
  const double rest = angle - whole * kHigh - whole * kLow;
  double cosine = 1, sine = 1;
  for (int k = 12; k > 0; k -= 2) {
    cosine = 1 - cosine * (rest * rest * (1.0 / (k * (k - 1))));
    sine = 1 - sine * (rest * rest * (1.0 / (k * (k + 1))));
  }
  sine *= rest;
  const Turn near = quarters % 2 == 0 ? Turn{cosine, sine} : Turn{-sine, cosine};
  return quarters % 4 < 2 ? near : Turn{-near.cosine, -near.sine};
}

}  // namespace plait::runtime::series
