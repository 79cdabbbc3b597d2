// The checks that `linear` shares with the collectives that fuse it.
#pragma once

#include "ops/operands.h"

namespace plait::ops {

struct LinearArguments {
  const plait_tensor *x, *weight, *experts, *bias, *scales;
  const plait_linear_options* options;
  bool is_grouped;
};

// Checks all but `out`, of which it sets the shape. Views keep the ranks that they were given with.
core::LinearCall linear_inputs(Operands& operands, const LinearArguments& given, bool reads_panels);

View linear_output(Operands& operands, const View& x, const plait_tensor* out, const Shape& shape);

// The back ends take a plain weight as one expert's.
void add_expert_axis(std::initializer_list<View*> views);

}  // namespace plait::ops
