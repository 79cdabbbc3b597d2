// One call's use of a GPU: the caller's device and stream, and temporary memory. Nothing here waits
// for the GPU, and all of it can be captured in a graph.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/executor.h"
#include "core/range.h"
#include "cuda/backend.h"
#include "cuda/driver.h"
#include "cuda/jobs.h"

namespace plait::cuda {

enum class Start : uint8_t {
  kInTurn,
  kEarly,     // while the last kernel ends. The kernel itself waits for its turn
  kTogether,  // all blocks at once, so that they may wait for each other
};

struct Grid {
  int64_t blocks;
  int64_t shared_bytes = 0;
  Start start = Start::kInTurn;
  int threads = kThreads;
};

// For a kernel that strides over `items`, one for each thread.
inline Grid grid_for(int64_t items) {
  return {core::min(core::divide_up(items, kThreads), 1 << 30)};
}

// Lets this thread set things up that last, which the capture of a graph forbids by default.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class Queue {
 public:
  Queue(core::Device device, const core::Context& context);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] const core::Context& context() const { return context_; }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  void record(cudaEvent_t event) const {
    check(cudaEventRecord(event, stream_), "recording an event");
  }
  // Work that is queued later waits for the event's latest record.
  void await(cudaEvent_t event) const {
    check(cudaStreamWaitEvent(stream_, event, 0), "waiting for an event");
  }

  // Uninitialised memory for the kernels that are queued before the Queue ends.
  std::byte* bytes(int64_t count);
  float* floats(int64_t count) { return reinterpret_cast<float*>(bytes(count * 4)); }
  std::byte* zeros(int64_t count);

  template <class Job>
  void launch(void (*kernel)(Job), const Grid& grid, const Job& job) const {
    check(start(kernel, grid, job), "launching a kernel");
  }

  // Returns false if the blocks cannot all run together, as when this process has part of a GPU.
  template <class Job>
  [[nodiscard]] bool try_launch(void (*kernel)(Job), const Grid& grid, const Job& job) const {
    const cudaError_t status = start(kernel, grid, job);
    if (status == cudaErrorCooperativeLaunchTooLarge) {
      cudaGetLastError();
      return false;
    }
    check(status, "launching a kernel");
    return true;
  }

 private:
  template <class Job>
  cudaError_t start(void (*kernel)(Job), const Grid& grid, const Job& job) const {
    if (grid.blocks == 0) return cudaSuccess;
    cudaLaunchAttribute attribute{};
    const cudaLaunchConfig_t config = configure(reinterpret_cast<void*>(kernel), grid, attribute);
    return cudaLaunchKernelEx(&config, kernel, job);
  }

  cudaLaunchConfig_t configure(const void* kernel, const Grid& grid,
                               cudaLaunchAttribute& attribute) const;

  int device_;
  DeviceScope scope_;
  const Gpu& gpu_;
  const core::Context& context_;
  cudaStream_t stream_;
  const plait_allocator* allocator_;
  std::vector<void*> borrowed_;
};

}  // namespace plait::cuda
