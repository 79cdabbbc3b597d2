// What the launchers of the two matmul kernels ask of each other.
#pragma once

#include "cuda/kernels/matmul/job.h"
#include "cuda/queue.h"

namespace plait::cuda {

// Chooses the job's shares, given the size of its tiles, and borrows what they need.
void share_out(MatmulJob& job, int rows, int columns, Queue& queue);

// Returns false, having done nothing, unless this GPU and this build have a kernel for the job.
bool launch_on_hopper(MatmulJob& job, plait_dtype dtype, Queue& queue);

}  // namespace plait::cuda
