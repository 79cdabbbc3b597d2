// Launches mix and post. The backward passes use them too, with transposed weights.
#pragma once

#include "cuda/jobs.h"
#include "cuda/queue.h"

namespace plait::cuda {

// `blocks` is a context's.
void launch_mix(const MixJob& job, const Queue& queue, int64_t blocks = 0);
void launch_post(const PostJob& job, const Queue& queue, int64_t blocks = 0);

}  // namespace plait::cuda
