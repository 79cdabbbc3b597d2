// Conversions must be exact to the bit: ties, subnormals, overflow and NaNs of any payload.
#include <bit>
#include <cmath>

#include "check/report.h"
#include "core/dtype.h"

namespace plait::check {
namespace {

// Every bf16 value, with the tails that decide a rounding to either 16-bit type.
std::vector<float> hard_values() {
  std::vector<float> values;
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low : {0x0000, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  return values;
}

// By arithmetic, and so independent of the bit tricks that it checks.
double nearest(double value, plait_dtype dtype) {
  if (!std::isfinite(value) || value == 0) return value;
  const bool is_half = dtype == PLAIT_FP16;
  const int last_place = std::max(std::ilogb(value), is_half ? -14 : -126) - (is_half ? 10 : 7);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) >= (is_half ? 0x1p16 : 0x1p128) ? value * INFINITY : rounded;
}

}  // namespace

void check_rounding(Report& report) {
  const std::vector<float> values = hard_values();
  const int64_t count = std::ssize(values);
  Array wide(PLAIT_FP32, {count});
  for (int64_t i = 0; i < count; ++i) wide.set(i, values[i]);
  Array one(PLAIT_FP32, {1});
  one.set(0, 1);
  for (const plait_dtype dtype : {PLAIT_FP16, PLAIT_BF16}) {
    report.begin(core::name_of(dtype));
    Values expected;
    for (const float value : values) expected.push_back(nearest(value, dtype));

    Array rounded(dtype, {1, count});
    for (int64_t i = 0; i < count; ++i) rounded.set(i, 0);
    mhc_post(wide, rounded, one, {}, rounded);
    report.expect_close("rounding", rounded.values(), expected, {0, 0});

    // With every operand of one type the kernels convert in another way. Here h carries the value.
    Array ones(dtype, {1, 32});
    for (int64_t i = 0; i < ones.count(); ++i) ones.set(i, 1);
    for (int64_t first = 0; first < count; first += count / 8) {
      const Array out(dtype, {count / 8, 32});
      static_post(ones, wide.view({count / 8}, first), out);
      const Values all = out.values();
      Values got;
      for (int64_t i = 0; i < count / 8; ++i) got.push_back(all[i * 32 + i / 8 % 32]);
      const auto from = expected.begin() + first;
      report.expect_close("rounding", got, Values(from, from + count / 8), {0, 0});
    }

    const Array unchanged(dtype, {1, count});
    static_pre(rounded, one, unchanged);
    report.expect_close("rounding", unchanged.values(), expected, {0, 0});
  }
}

}  // namespace plait::check
