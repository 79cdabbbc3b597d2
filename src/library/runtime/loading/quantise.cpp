#include "runtime/loading/quantise.h"

#include <algorithm>
#include <bit>

namespace plait::runtime {
namespace {

// A float with a sign bit, and subnormal values but no infinity.
struct NarrowFloat {
  int bits, fraction_bits, bias;
  float largest;
};
constexpr NarrowFloat kE4M3 = {8, 3, 7, 448}, kE2M1 = {4, 1, 1, 6};

using Run = std::array<float, core::kRun>;
using Codes = std::array<uint8_t, core::kRun>;

float power_of_two(int exponent) { return std::bit_cast<float>((exponent + 127) << 23); }
int exponent_of(float magnitude) { return (std::bit_cast<int32_t>(magnitude) >> 23) - 127; }

// Rounds run / 2^exponent to nearest, ties to even, and returns the sum of the squared errors.
template <const NarrowFloat& kType>
float round_run(const Run& run, int exponent, Codes& codes) {
  Run errors;
  const float factor = power_of_two(-exponent);
  for (size_t k = 0; k < run.size(); ++k) {
    const float wanted = std::abs(run[k]) * factor;
    const float size = std::min(wanted, kType.largest);
    // A float whose last place is the type's spacing here makes the adder round for us.
    const int binade = std::max(exponent_of(size), 1 - kType.bias);
    const float rounder = power_of_two(binade - kType.fraction_bits + 23);
    const float sum = size + rounder;
    const int steps = std::bit_cast<int32_t>(sum) - std::bit_cast<int32_t>(rounder);
    const int sign = static_cast<int>(std::bit_cast<uint32_t>(run[k]) >> 31) << (kType.bits - 1);
    codes[k] =
        static_cast<uint8_t>(sign | (((binade + kType.bias - 1) << kType.fraction_bits) + steps));
    errors[k] = sum - rounder - wanted;
  }
  float total = 0;
  for (const float error : errors) total += error * error;
  return total;
}

// Returns the scale. Of the two that suit the largest value, the finer may clip it and yet be
// better.
template <const NarrowFloat& kType>
uint8_t quantise_run(const Run& run, Codes& codes) {
  int32_t largest = 0;
  for (const float value : run)
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  codes = {};
  if (largest >= 0x7f800000) return 255;
  // Lower scales would make products subnormal, which the bf16 units leave to slower code.
  const int fine =
      std::max(exponent_of(std::bit_cast<float>(largest)) - exponent_of(kType.largest), -64);
  Codes coarse;
  if (round_run<kType>(run, fine, codes) <= 4 * round_run<kType>(run, fine + 1, coarse))
    return static_cast<uint8_t>(fine + 127);
  codes = coarse;
  return static_cast<uint8_t>(fine + 128);
}

}  // namespace

void quantise_row(std::span<const float> values, core::WeightFormat format, std::byte* codes,
                  std::byte* scales) {
  const bool is_fp8 = format == core::WeightFormat::kFp8;
  for (size_t first = 0; first < values.size(); first += core::kRun) {
    const size_t count = std::min<size_t>(values.size() - first, core::kRun);
    Run run = {};
    std::ranges::copy(values.subspan(first, count), run.begin());
    Codes own;
    *scales++ = std::byte{is_fp8 ? quantise_run<kE4M3>(run, own) : quantise_run<kE2M1>(run, own)};
    for (size_t k = 0; k < count; k += is_fp8 ? 1 : 2)
      *codes++ = static_cast<std::byte>(is_fp8 ? own[k] : own[k] | own[k + 1] << 4);
  }
}

}  // namespace plait::runtime
