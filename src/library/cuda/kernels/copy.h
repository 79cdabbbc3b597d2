// Copies between any two layouts.
#pragma once

#include "core/shape.h"
#include "cuda/device/threads.h"

namespace plait::cuda {

struct CopyJob {
  struct Axis {
    int64_t extent, from_step, to_step;  // steps are in bytes
  };

  const std::byte* from;
  std::byte* to;
  int64_t count;
  int rank = 0;
  Axis axes[core::Shape::kCapacity + 1] = {};  // the fastest first
};

template <class Unit>
__global__ void copy_kernel(const __grid_constant__ CopyJob job) {
  for_each_item(job.count, [&](int64_t item) {
    const std::byte* from = job.from;
    std::byte* to = job.to;
    for (int k = 0; k < job.rank; ++k) {
      const CopyJob::Axis& axis = job.axes[k];
      const int64_t index = item % axis.extent;
      item /= axis.extent;
      from += index * axis.from_step;
      to += index * axis.to_step;
    }
    *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
  });
}

}  // namespace plait::cuda
