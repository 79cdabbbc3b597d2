// Turns the CUDA runtime's failures into ours.
#pragma once

#include <cuda_runtime.h>

#include "core/error.h"

namespace plait::cuda {

// Also clears the failure, which the runtime would otherwise report again.
inline const char* describe(cudaError_t status) {
  cudaGetLastError();
  return cudaGetErrorString(status);
}

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  core::fail(status == cudaErrorMemoryAllocation ? PLAIT_OUT_OF_MEMORY : PLAIT_RUNTIME_ERROR,
             "CUDA failed while ", doing, ": ", describe(status));
}

}  // namespace plait::cuda
