// Finds out what this CPU can run, and chooses the kernels.
#pragma once

#include <string>

#include "cpu/level_choice.h"

namespace plait::cpu {

struct Machine {
  std::string model;
  std::string features;
  std::string levels;
  LevelChoice choice;
};

// Found at the first call. Throws if PLAIT_ISA names no level.
Machine& machine();

inline const char* isa() { return machine().choice.expected().name; }

// For all but the products.
inline const Kernels& kernels() { return machine().choice.expected().kernels; }

// For a matmul or a linear that is about to run on activations of `dtype`.
inline const Level& level_for_products(plait_dtype dtype) {
  return dtype == PLAIT_BF16 ? machine().choice.permitted() : machine().choice.expected();
}

}  // namespace plait::cpu
