#include "cuda/linear.h"

#include "cuda/kernels/elementwise.h"

namespace plait::cuda {
namespace {

template <class T>
Grid grid_of(const Extent& extent, int64_t blocks) {
  return grid_for(extent.tokens * extent.width / kColumnsOf<T>, blocks);
}

}  // namespace

void launch_mix(const MixJob& job, const Queue& queue, int64_t blocks) {
  core::with_type(job.x.dtype, [&]<class T>() {
    queue.launch(job.extent.streams == 4 ? mix_kernel<T, 4> : mix_kernel<T, 0>,
                 grid_of<T>(job.extent, blocks), job);
  });
}

void launch_post(const PostJob& job, const Queue& queue, int64_t blocks) {
  core::with_type(job.out.dtype, [&]<class T>() {
    queue.launch(job.extent.streams == 4 ? post_four_kernel<T> : post_kernel<T>,
                 grid_of<T>(job.extent, blocks), job);
  });
}

}  // namespace plait::cuda
