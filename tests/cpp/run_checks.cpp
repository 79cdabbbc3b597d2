// Runs the cases of `plait check` on the instruction-set level that the argument names, or on
// "cuda". A second argument, such as "matmul", names the only group of cases to run.
#include <cstdio>
#include <exception>
#include <string_view>

#include "check/check.h"
#include "level.h"

namespace {

int run(const char* level, const char* only) {
  const bool is_cuda = std::string_view(level) == "cuda";
  if (!is_cuda && !use_level(level)) return kSkipped;
  if (is_cuda && plait::cuda_info().devices == 0) {
    std::printf("skipped: %s\n", plait::cuda_info().problem);
    return kSkipped;
  }
  const auto results = plait::check::run(is_cuda ? PLAIT_CUDA : PLAIT_CPU, only);
  int passed = 0;
  int failed = 0;
  for (const auto& [subject, label, error] : results) {
    ++(error <= 1 ? passed : failed);
    if (error > 1) std::printf("FAILED %s, %s: %g\n", subject.c_str(), label.c_str(), error);
  }
  std::printf("%s: %d passed, %d failed\n", level, passed, failed);
  return failed == 0 && passed > 0 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc > 1 ? argv[1] : plait::cpu_info().isa, argc > 2 ? argv[2] : "");
  } catch (const std::exception& error) {
    std::printf("FAILED %s\n", error.what());
    return 1;
  }
}
