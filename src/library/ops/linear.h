// The checks that `linear` shares with the collectives that fuse it.
#pragma once

#include "ops/operands.h"

namespace plait::ops {

struct LinearArguments {
  const plait_tensor *x, *weight, *experts, *bias, *scales;
  const plait_linear_options* options;
  bool is_grouped;
};

// Checks that the views of the codes and scales fit each other and `options`, and fills in the
// rest.
void describe_weight(core::Weight& weight, const plait_linear_options& options);

// Of the views that `describe_weight` takes.
inline constexpr Dtypes kCodeTypes = {PLAIT_FP32,     PLAIT_FP16,  PLAIT_BF16,
                                      PLAIT_FP8_E4M3, PLAIT_UINT8, PLAIT_INT8};
inline constexpr Dtypes kScaleTypes = {PLAIT_FP32, PLAIT_E8M0, PLAIT_UINT8};

// Checks all but `out`, of which it sets the shape. Views keep the ranks that they were given with.
core::LinearCall linear_inputs(Operands& operands, const LinearArguments& given, bool reads_panels);

View linear_output(Operands& operands, const View& x, const plait_tensor* out, const Shape& shape);

// The back ends take a plain weight as one expert's.
void add_expert_axis(std::initializer_list<View*> views);

}  // namespace plait::ops
