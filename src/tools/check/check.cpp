#include "check/check.h"

#include "check/report.h"

namespace plait::check {

int64_t multiprocessors() {
  return device_in_use->kind() == PLAIT_CUDA ? gpu_info(0).multiprocessors : 0;
}

std::vector<Result> run(plait_device device, std::string_view only) {
  device_in_use = &devices::device(device);
  Report report;
  for (const auto& [name, check] :
       {std::pair<std::string_view, void (*)(Report&)>{"rounding", check_rounding},
        {"static", check_static},
        {"dynamic", check_dynamic},
        {"gradients", check_gradients},
        {"same_bits", check_same_bits},
        {"common_bits", check_common_bits},
        {"norm", check_norm},
        {"layers", check_layers},
        {"matmul", check_matmul},
        {"runtime", check_runtime}}) {
    if (only.empty() || only == name) check(report);
  }
  return report.results;
}

}  // namespace plait::check
