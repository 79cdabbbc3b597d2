// All work goes on CUDA's default stream.
#include <algorithm>
#include <vector>

#include "common/device.h"
#include "cuda/driver.h"

namespace plait::devices {
namespace {

using cuda::check;

class Cuda final : public Device {
 public:
  [[nodiscard]] plait_device kind() const override { return PLAIT_CUDA; }

  [[nodiscard]] std::shared_ptr<void> select(int index) const override {
    return std::make_shared<cuda::DeviceScope>(index);
  }

  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes) const override {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) return nullptr;
    check(status, "allocating memory");
    return {memory, cudaFree};
  }
  void copy(void* to, const void* from, size_t bytes) const override {
    if (bytes > 0) check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying memory");
  }
  void fill(void* memory, int value, size_t bytes) const override {
    if (bytes > 0) check(cudaMemset(memory, value, bytes), "filling memory");
  }
  [[nodiscard]] bool holds(const void* memory, const void* expected, size_t bytes) const override {
    std::vector<std::byte> found(bytes);
    copy(found.data(), memory, bytes);
    return std::equal(found.begin(), found.end(), static_cast<const std::byte*>(expected));
  }

  void synchronize() const override { check(cudaDeviceSynchronize(), "running queued work"); }

  [[nodiscard]] Mark mark() const override {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "creating an event");
    Mark mark(event, cudaEventDestroy);
    check(cudaEventRecord(event), "recording an event");
    return mark;
  }

  [[nodiscard]] float milliseconds_between(const Mark& start, const Mark& end) const override {
    const auto reached = [](const Mark& mark) {
      auto* const event = static_cast<cudaEvent_t>(mark.get());
      check(cudaEventSynchronize(event), "running queued work");
      return event;
    };
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, reached(start), reached(end)), "timing events");
    return milliseconds;
  }
};

}  // namespace

const Device& cuda_device() {
  static const auto* const kCuda = new Cuda;
  return *kCuda;
}

}  // namespace plait::devices
