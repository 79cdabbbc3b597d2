// The collectives, with or without a matmul.
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace plait::comm {

void run(const Call& call, Group& group, const core::Context& context);

// The parts of `run`, once the ranks have agreed on the call and the plan.
void reduce(const Call& call, const Plan& plan, Group& group, const core::Context& context);
void gather(const Call& call, const Plan& plan, Group& group, const core::Context& context);

}  // namespace plait::comm
