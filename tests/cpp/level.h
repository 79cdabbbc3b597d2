// Pins a test to one instruction-set level.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "plait/plait.hpp"

inline constexpr int kSkipped = 77;

// Before any other call. Says why, if this CPU lacks the level.
inline bool use_level(const char* level) {
  setenv("PLAIT_ISA", level, 1);
  const plait_cpu_info cpu = plait::cpu_info();
  if (std::string_view(cpu.isa) == level) return true;
  std::printf("skipped: this CPU has only these levels: %s\n", cpu.levels);
  return false;
}
