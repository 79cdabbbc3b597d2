#include "check/report.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/dtype.h"

namespace plait::check {
namespace {

constexpr double kFailed = std::numeric_limits<double>::infinity();

}  // namespace

Tolerance one_rounding(plait_dtype dtype, double carried) {
  const core::TypeInfo& type = *core::find_type(dtype);
  const double relative = std::ldexp(1, -type.significand_bits);
  // The bf16 instructions count fp32's subnormal values as zero.
  return {relative, carried + std::max(std::ldexp(relative, type.least_exponent), 0x1p-126)};
}

double largest_magnitude(const Values& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

void Report::expect_close(const std::string& subject, const Values& got, const Values& expected,
                          Tolerance tolerance) {
  double worst = got.size() == expected.size() ? 0 : kFailed;
  for (size_t i = 0; i < got.size() && worst < kFailed; ++i) {
    if (got[i] == expected[i] || (std::isnan(got[i]) && std::isnan(expected[i]))) continue;
    const double error = std::abs(got[i] - expected[i]) /
                         (tolerance.relative * std::abs(expected[i]) + tolerance.absolute);
    worst = std::isnan(error) ? kFailed : std::max(worst, error);
  }
  record(subject, worst);
}

void Report::expect(const std::string& subject, bool holds) {
  record(subject, holds ? 0 : kFailed);
}

void Report::record(const std::string& subject, double error) {
  for (auto result = results.rbegin(); result != results.rend() && result->label == label_;
       ++result) {
    if (result->subject == subject) {
      result->error = std::max(result->error, error);
      return;
    }
  }
  results.push_back({subject, label_, error});
}

}  // namespace plait::check
