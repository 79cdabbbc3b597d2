// The checks that matmul shares with its fused forms.
#pragma once

#include "core/calls.h"

namespace plait::ops {

core::MatmulCall matmul_inputs(const plait_tensor* a, const plait_tensor* b,
                               const plait_tensor* bias);

// Of a's type or fp32, with these leading axes.
core::View matmul_output(const core::MatmulCall& call, const plait_tensor* out,
                         const core::Shape& rows);

}  // namespace plait::ops
