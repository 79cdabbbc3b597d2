// The collectives, with or without a matmul.
#pragma once

#include "comm/group.h"
#include "core/calls.h"

namespace plait::comm {

using Call = core::CollectiveCall;
using core::Pattern;

// Up to this size, a second round costs more than every rank's adding up everything.
inline constexpr int64_t kMostBytesInOneRound = 16 << 10;

void run(const Call& call, Group& group, core::Context context);

// For anything else that the ranks do together: fails on all unless all pass the same.
void agree(Group& group, const char* name, const core::Shape& arguments);

// Counts a call that has failed on this rank before `run` or `agree`. It fails on the others too.
void skip(Group& group) noexcept;

// The parts of `run`, once the ranks have agreed on the call and on the context's plan.
void reduce(const Call& call, Group& group, const core::Context& context);
void gather(const Call& call, Group& group, const core::Context& context);

}  // namespace plait::comm
