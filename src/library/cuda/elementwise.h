// Launches mix and post. The backward passes use them too, with transposed weights.
#pragma once

#include "cuda/jobs.h"
#include "cuda/queue.h"

namespace plait::cuda {

void launch_mix(const MixJob& job, const Queue& queue);
void launch_post(const PostJob& job, const Queue& queue);

}  // namespace plait::cuda
