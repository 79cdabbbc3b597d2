// Runs the cases of `plait check` on the instruction-set level that the argument names, or on
// "cuda".
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string_view>

#include "check/check.h"
#include "plait/plait.hpp"

namespace {

constexpr int kSkipped = 77;

int run(const char* level) {
  const bool is_cuda = std::string_view(level) == "cuda";
  if (!is_cuda) setenv("PLAIT_ISA", level, 1);
  const plait_cpu_info cpu = plait::cpu_info();
  if (is_cuda && plait::cuda_info().devices == 0) {
    std::printf("skipped: %s\n", plait::cuda_info().problem);
    return kSkipped;
  }
  if (!is_cuda && std::string_view(cpu.isa) != level) {
    std::printf("skipped: this CPU has only these levels: %s\n", cpu.levels);
    return kSkipped;
  }
  int passed = 0;
  int failed = 0;
  for (const auto& [subject, label, error] :
       plait::check::run_all(is_cuda ? PLAIT_CUDA : PLAIT_CPU)) {
    ++(error <= 1 ? passed : failed);
    if (error > 1) std::printf("FAILED %s, %s: %g\n", subject.c_str(), label.c_str(), error);
  }
  std::printf("%s: %d passed, %d failed\n", level, passed, failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc > 1 ? argv[1] : plait::cpu_info().isa);
  } catch (const std::exception& error) {
    std::printf("FAILED %s\n", error.what());
    return 1;
  }
}
