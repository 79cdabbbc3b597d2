// Collects the cases' results, each measured against its tolerance.
#pragma once

#include <array>
#include <sstream>
#include <string>
#include <vector>

#include "check/array.h"
#include "check/check.h"

namespace plait::check {

inline constexpr std::array kDtypes = {PLAIT_FP32, PLAIT_FP16, PLAIT_BF16};

// An element may be off by `relative` times its expected value, plus `absolute`.
struct Tolerance {
  double relative;
  double absolute;
};

// One rounding to `dtype`, of a value that was already off by `carried`.
Tolerance one_rounding(plait_dtype dtype, double carried);

double largest_magnitude(const Values& values);

class Report {
 public:
  // Names the case that the following expectations belong to.
  template <class... Parts>
  void begin(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    label_ = text.str();
  }

  void expect_close(const std::string& subject, const Values& got, const Values& expected,
                    Tolerance tolerance);
  void expect(const std::string& subject, bool holds);

  std::vector<Result> results;

 private:
  void record(const std::string& subject, double error);

  std::string label_;
};

// Of the GPU that is checked, or 0. Its largest kernels are reached only by cases that fill it.
int64_t multiprocessors();

void check_rounding(Report& report);
void check_static(Report& report);
void check_dynamic(Report& report);
void check_gradients(Report& report);
void check_same_bits(Report& report);
void check_common_bits(Report& report);
void check_norm(Report& report);
void check_layers(Report& report);
void check_matmul(Report& report);
void check_runtime(Report& report);

}  // namespace plait::check
