#include "cuda/backend.h"

#include "cuda/driver.h"

namespace plait::cuda {
namespace {

constexpr int kOldestArchitecture = 80;
constexpr core::Backend kBackend = {
    mix, post, pre, sinkhorn, blend_backward, pre_backward, sinkhorn_backward, matmul, prepare};

Machine inspect() {
  Machine found = {PLAIT_CUDA_ARCHITECTURES, {}, {}};
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    found.problem = std::string("CUDA finds no usable GPU and driver: ") + describe(status);
    return found;
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    found.gpus.push_back({properties.name, 10 * properties.major + properties.minor,
                          properties.multiProcessorCount,
                          static_cast<int64_t>(properties.totalGlobalMem), properties.l2CacheSize,
                          static_cast<int64_t>(properties.sharedMemPerBlockOptin)});
  }
  return found;
}

}  // namespace

const Machine& machine() {
  static const Machine& kMachine = *new Machine(inspect());  // outlives static destructors
  return kMachine;
}

void require_usable(const core::View& view) {
  const Gpu& gpu = machine().gpus[view.device.index];
  core::require(gpu.architecture >= kOldestArchitecture, view.name, " is on device ", view.device,
                ", an sm_", gpu.architecture, "; Plait needs sm_", kOldestArchitecture,
                " or later");
  if (view.count() == 0) return;
  // A kernel that met a wrong pointer would end every later use of the GPU in this process.
  const DeviceScope scope(view.device.index);
  cudaPointerAttributes memory{};
  check(cudaPointerGetAttributes(&memory, view.data), "looking up a pointer");
  core::require(memory.type != cudaMemoryTypeUnregistered &&
                    (memory.type != cudaMemoryTypeDevice || memory.device == view.device.index),
                view.name, " is said to be on device ", view.device, ", but its data (at ",
                static_cast<void*>(view.data), ") is not");
}

const core::Backend& backend() { return kBackend; }

}  // namespace plait::cuda
