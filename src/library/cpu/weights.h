// The layout in which the kernels like a weight matrix.
#pragma once

#include "core/executor.h"
#include "core/memory.h"
#include "core/view.h"

namespace plait::cpu {

// `weights` itself if the kernels can use it and a copy would not pay for itself over `tokens`;
// otherwise a copy in `workspace`. Widening is exact, so the bits are the same either way.
core::View weights_for(const core::View& weights, int64_t tokens, core::Workspace& workspace,
                       const core::Executor& executor);

}  // namespace plait::cpu
