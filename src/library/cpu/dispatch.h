// Finds out what this CPU can run, and chooses the kernels.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace plait::cpu {

struct Machine {
  std::string model;
  std::string features;
  std::string levels;
  const char* isa = nullptr;
  Kernels kernels{};
};

// Decided at the first call. Throws if PLAIT_ISA names no level.
const Machine& machine();

inline const Kernels& kernels() { return machine().kernels; }

}  // namespace plait::cpu
