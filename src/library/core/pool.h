// Plait's own threads, for callers that bring no executor.
#pragma once

#include <cstdint>

#include "plait/plait.h"

namespace plait::core {

int pool_threads();
void set_pool_threads(int threads);
// For good, as the ranks of a smaller group still share their host with those of a larger one.
void limit_default_threads(int threads);

// Calls task(i, i + 1, argument) for each i below `count`, which is at most PLAIT_MAX_THREADS.
// A caller that finds the pool busy does its work itself.
void run_on_pool(int64_t count, plait_task task, void* argument);

}  // namespace plait::core
