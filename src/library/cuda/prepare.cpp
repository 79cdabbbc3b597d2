// Prepared weights: a copy whose rows the kernels can read where they lie.
#include "cuda/backend.h"
#include "cuda/staging.h"

namespace plait::cuda {

core::Prepared prepare(const core::View& weights, const core::Context& context) {
  const Queue queue(weights.device, context);
  const int64_t row = core::round_up(weights.shape[1], kPack);
  void* memory = nullptr;
  check(cudaMalloc(&memory,
                   std::max<int64_t>(weights.shape[0] * row * core::size_of(weights.dtype), 1)),
        "allocating prepared weights");
  core::Prepared prepared = {std::shared_ptr<void>(memory, cudaFree),
                             core::dense_view(memory, weights.dtype, weights.shape, row)};
  copy_array(weights, prepared.view, queue);
  return prepared;
}

}  // namespace plait::cuda
