// What the CUDA runtime leaves to the driver: its functions by name, and a thread's context.
#pragma once

#include <cuda.h>

#include "cuda/status.h"

namespace plait::cuda {

// Asked of the runtime, so that nothing links against the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
        "looking up the driver's functions");
  return reinterpret_cast<Function*>(function);
}

// Makes a device current on this thread, for the runtime and the driver. A new thread has no
// context, and the runtime reports that as device 0. So this restores the caller's context and not
// its device, which could create a context on a GPU that the process never uses.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    static auto* const kGetContext = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static auto* const kSetContext = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    int current = -1;
    kGetContext(&callers_);
    if (callers_ != nullptr) check(cudaGetDevice(&current), "asking for the current device");
    if (current == device) return;
    check(cudaSetDevice(device), "selecting the device");
    restore_ = kSetContext;
  }
  ~DeviceScope() {
    if (restore_ != nullptr) restore_(callers_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext callers_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

}  // namespace plait::cuda
