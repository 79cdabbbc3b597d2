// Stands in for the CUDA back end in a build without it.
#include "cuda/backend.h"
#include "cuda/peers.h"

namespace plait::cuda {

const Machine& machine() {
  static const Machine& kMachine = *new Machine{
      "",
      {},
      "this build of Plait has no CUDA kernels. Put nvcc 12.8 or later on the PATH and rebuild, "
      "with `pip install --force-reinstall --no-cache-dir . -Ccmake.define.PLAIT_CUDA=ON` or "
      "`cmake -DPLAIT_CUDA=ON`"};
  return kMachine;
}

// With no GPU, the ops layer refuses every call before it comes to these.
void require_usable(const core::View& /*view*/) {
  core::fail(PLAIT_RUNTIME_ERROR, machine().problem);
}

const core::Backend& backend() { core::fail(PLAIT_RUNTIME_ERROR, machine().problem); }

std::unique_ptr<Peers> make_peers(int /*device*/, double /*timeout*/) {
  core::fail(PLAIT_RUNTIME_ERROR, machine().problem);
}

}  // namespace plait::cuda
