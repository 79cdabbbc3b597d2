#include "cuda/queue.h"

#include <map>
#include <mutex>

namespace plait::cuda {
namespace {

// A pool of our own, as the device's default one hands its memory back at every synchronisation.
cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  if (const auto found = pools.find(device); found != pools.end()) return found->second;

  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  uint64_t kept_bytes = 256 << 20;
  cudaMemPool_t pool = nullptr;
  const RelaxedCapture relaxed;
  check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "creating a memory pool");
  return pools[device] = pool;
}

cudaFuncAttributes attributes_of(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes;
}

// It follows the build and not the device: PTX for sm_80 runs on a Hopper, but without the wait.
bool can_await_earlier_kernels(const void* kernel) {
  return attributes_of(kernel).ptxVersion >= 90;
}

constexpr int64_t kDefaultSharedBytes = 48 << 10;

// All threads share a kernel's limit, so one that set it to its own launch's size could lower it
// under another's launch. The driver keeps a limit for each context, so we ask it what is set.
void allow_all_shared_memory(const void* kernel, const Gpu& gpu) {
  const cudaFuncAttributes attributes = attributes_of(kernel);
  const int most = static_cast<int>(gpu.shared_bytes - attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes >= most) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
        "asking for shared memory");
}

}  // namespace

Queue::Queue(core::Device device, const core::Context& context)
    : device_(device.index),
      scope_(device.index),
      gpu_(machine().gpus[device.index]),
      context_(context),
      stream_(static_cast<cudaStream_t>(context.stream)),
      allocator_(context.allocator) {}

Queue::~Queue() {
  for (void* const memory : borrowed_) {
    if (allocator_ != nullptr) {
      allocator_->release(allocator_->state, memory);
    } else {
      cudaFreeAsync(memory, stream_);
    }
  }
}

std::byte* Queue::bytes(int64_t count) {
  const auto size = static_cast<size_t>(std::max<int64_t>(count, 1));
  borrowed_.reserve(borrowed_.size() + 1);
  void* memory = nullptr;
  if (allocator_ == nullptr) {
    check(cudaMallocFromPoolAsync(&memory, size, pool_of(device_), stream_),
          "allocating temporary memory");
  } else if (memory = allocator_->allocate(allocator_->state, size); memory == nullptr) {
    core::fail(PLAIT_OUT_OF_MEMORY, "cuda:", device_, " is out of memory: the allocator refused ",
               size, " bytes");
  }
  borrowed_.push_back(memory);
  core::require(reinterpret_cast<uintptr_t>(memory) % 256 == 0, "allocator.allocate returned ",
                memory, "; expected a multiple of 256");
  return static_cast<std::byte*>(memory);
}

std::byte* Queue::zeros(int64_t count) {
  std::byte* const memory = bytes(count);
  check(cudaMemsetAsync(memory, 0, count, stream_), "clearing temporary memory");
  return memory;
}

cudaLaunchConfig_t Queue::configure(const void* kernel, const Grid& grid,
                                    cudaLaunchAttribute& attribute) const {
  core::require(grid.blocks <= INT32_MAX, "the call needs ", grid.blocks,
                " blocks of threads; the limit is ", INT32_MAX);
  if (grid.shared_bytes > kDefaultSharedBytes) allow_all_shared_memory(kernel, gpu_);
  cudaLaunchConfig_t config{};
  config.gridDim.x = static_cast<unsigned>(grid.blocks);
  config.blockDim.x = grid.threads;
  config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_;
  config.attrs = &attribute;
  if (grid.start == Start::kTogether) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
    config.numAttrs = 1;
  } else if (grid.start == Start::kEarly && can_await_earlier_kernels(kernel)) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    config.numAttrs = 1;
  }
  return config;
}

}  // namespace plait::cuda
