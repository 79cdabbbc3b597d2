// The checks that matmul and its fused forms share.
#pragma once

#include "ops/operands.h"

namespace plait::ops {

core::MatmulCall matmul_inputs(Operands& operands, const plait_tensor* a, const plait_tensor* b,
                               const plait_tensor* bias, bool may_be_batch = false);

// `rows` is the result's shape, less its last axis.
View matmul_output(Operands& operands, const core::MatmulCall& call, const plait_tensor* out,
                   const Shape& rows);

}  // namespace plait::ops
