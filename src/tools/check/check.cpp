#include "check/check.h"

#include "check/report.h"

namespace plait::check {

std::vector<Result> run(plait_device device, bool is_matmul_alone) {
  device_in_use = &devices::device(device);
  Report report;
  if (!is_matmul_alone) {
    for (const auto check : {check_rounding, check_static, check_dynamic, check_gradients,
                             check_same_bits, check_norm})
      check(report);
  }
  check_matmul(report);
  return report.results;
}

}  // namespace plait::check
