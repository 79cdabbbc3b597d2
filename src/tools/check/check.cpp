#include "check/check.h"

#include "check/report.h"

namespace plait::check {

std::vector<Result> run_all(plait_device device) {
  device_in_use = &devices::device(device);
  Report report;
  check_rounding(report);
  check_static(report);
  check_dynamic(report);
  check_gradients(report);
  check_same_bits(report);
  check_matmul(report);
  return report.results;
}

std::vector<Result> run_matmul(plait_device device) {
  device_in_use = &devices::device(device);
  Report report;
  check_matmul(report);
  return report.results;
}

}  // namespace plait::check
