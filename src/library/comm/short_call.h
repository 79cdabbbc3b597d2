// A small collective on one host, whose values travel with its header. That saves a round.
#pragma once

#include "comm/collectives.h"

namespace plait::comm {

// The same on all ranks that agree on the call.
bool is_short(const Call& call, const Group& group);

void write_short(const Call& call, std::byte* to, const core::Executor& executor);
// `values` are what each rank has written.
void finish_short(const Call& call, std::span<const std::byte*> values, int rank,
                  const core::Executor& executor);

}  // namespace plait::comm
