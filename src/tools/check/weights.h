// Random weights for `linear`, in any of its formats.
#pragma once

#include <algorithm>
#include <cmath>

#include "check/array.h"
#include "core/dtype.h"
#include "core/range.h"

namespace plait::check {

// A small float with a sign, `mantissa_bits`, and no infinity.
inline double value_of(int code, int exponent_bits, int mantissa_bits) {
  const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
  const int mantissa =
      (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double magnitude = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  return (code >> (exponent_bits + mantissa_bits) & 1) != 0 ? -magnitude : magnitude;
}

// A stack of two experts' matrices, and their values.
struct Weights {
  Weights(plait_dtype format, int64_t n, int64_t k, Random& random)
      : codes(format, {2, n, format == PLAIT_UINT8 ? k / 2 : k}) {
    if (core::is_storage_type(format)) {
      codes = Array(format, codes.shape(), random, 1 / std::sqrt(static_cast<double>(k)));
      values = codes.values();
      return;
    }
    const bool is_fp4 = format == PLAIT_UINT8;
    const int64_t rows = is_fp4 ? 1 : 32;
    const int64_t columns = is_fp4 ? 32 : 128;
    const int64_t down = core::divide_up(n, rows);
    const int64_t across = core::divide_up(k, columns);
    const Array& grid = scales.emplace(PLAIT_E8M0, std::vector{int64_t{2}, down, across});
    auto* const exponents = static_cast<uint8_t*>(Tensor(grid).data);
    auto* const bytes = static_cast<uint8_t*>(Tensor(codes).data);
    std::generate_n(exponents, grid.count(), [&] { return (is_fp4 ? 119 : 114) + random() % 3; });
    std::generate_n(bytes, codes.count(), [&] {
      const auto code = random() % 256;
      return is_fp4 || code % 128 != 127 ? code : 0;  // not FP8's NaN
    });
    for (int64_t index = 0; index < 2 * n * k; ++index) {
      const double value =
          is_fp4 ? value_of(bytes[index / 2] >> index % 2 * 4, 2, 1) : value_of(bytes[index], 4, 3);
      const int64_t scale =
          (index / k / n * down + index / k % n / rows) * across + index % k / columns;
      values.push_back(std::ldexp(value, exponents[scale] - 127));
    }
    block = {rows, columns};
  }

  [[nodiscard]] Scales scaling() const { return {scales, block.first, block.second}; }

  Array codes;
  OptionalArray scales;
  std::pair<int64_t, int64_t> block{};
  Values values;
};

}  // namespace plait::check
