#include "cuda/elementwise.h"

#include "cuda/kernels/elementwise.h"

namespace plait::cuda {
namespace {

template <class T>
Grid grid_of(const Extent& extent, const core::Context& context) {
  Grid grid = grid_for(extent.tokens * extent.width / kColumnsOf<T>);
  grid.blocks = core::min(core::knob_or(context.plan.blocks, grid.blocks), grid.blocks);
  context.record(&core::Plan::blocks, grid.blocks);
  return grid;
}

}  // namespace

void launch_mix(const MixJob& job, const Queue& queue) {
  core::with_type(job.x.dtype, [&]<class T>() {
    queue.launch(job.extent.streams == 4 ? mix_kernel<T, 4> : mix_kernel<T, 0>,
                 grid_of<T>(job.extent, queue.context()), job);
  });
}

void launch_post(const PostJob& job, const Queue& queue) {
  core::with_type(job.out.dtype, [&]<class T>() {
    queue.launch(job.extent.streams == 4 ? post_four_kernel<T> : post_kernel<T>,
                 grid_of<T>(job.extent, queue.context()), job);
  });
}

}  // namespace plait::cuda
