// A checked plait_problem, and where it is to run.
#pragma once

#include "tuning/key.h"

namespace plait::tuning {

struct Problem {
  Op op;
  plait_dtype dtype;
  core::Device device;
  bool transpose_a, transpose_b;
  Sizes sizes;
  int ranks = 1;
};

}  // namespace plait::tuning
