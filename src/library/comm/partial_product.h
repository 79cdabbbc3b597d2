// A rank's own product in a fused reduction.
#pragma once

#include "comm/collectives.h"
#include "core/executor.h"

namespace plait::comm {

// Writes `columns` of the product of the rows `a` to `to`, as a dense matrix of fp32.
void partial_product(const Call& call, const core::View& a, core::Range columns, std::byte* to,
                     Group& group, const core::Context& context);

}  // namespace plait::comm
