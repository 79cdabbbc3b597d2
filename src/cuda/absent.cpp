// Stands in for the CUDA back end in a build without it.
#include "cuda/backend.h"

namespace plait::cuda {

const Machine& machine() {
  static const Machine kMachine = {
      "",
      {},
      "this build of Plait has no CUDA kernels. Put nvcc 12.8 or later on the PATH and rebuild, "
      "with `pip install --force-reinstall --no-cache-dir . -Ccmake.define.PLAIT_CUDA=ON` or "
      "`cmake -DPLAIT_CUDA=ON`"};
  return kMachine;
}

void require_usable(const core::View& view) {
  static_cast<void>(machine().gpu(view.device.index, view.name, " is on device cuda:"));
}

const core::Backend& backend() { core::fail(PLAIT_RUNTIME_ERROR, machine().problem); }

}  // namespace plait::cuda
