// Memory and clocks of the CPU or of the current GPU, behind one interface. The operators never
// need this, as their callers own the memory. It serves the callers that we ship: the checks, the
// tuner and the Ascend-style runtime. Failures are exceptions.
#pragma once

#include <cstddef>
#include <memory>

#include "plait/plait.h"

namespace plait::devices {

// A point in the device's order of work.
using Mark = std::shared_ptr<void>;

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual plait_device kind() const = 0;

  // Makes that GPU the current one, for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> select(int index) const = 0;

  // Null if there is not that much.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(size_t bytes) const = 0;
  // Either side may be the host's. These come after the work that is queued, and before any later.
  virtual void copy(void* to, const void* from, size_t bytes) const = 0;
  virtual void fill(void* memory, int value, size_t bytes) const = 0;
  // `expected` is the host's.
  [[nodiscard]] virtual bool holds(const void* memory, const void* expected,
                                   size_t bytes) const = 0;

  virtual void synchronize() const = 0;
  [[nodiscard]] virtual Mark mark() const = 0;
  // Waits for both.
  [[nodiscard]] virtual float milliseconds_between(const Mark& start, const Mark& end) const = 0;
};

// Says why, if there is no such device.
const Device& device(plait_device kind);

const Device& cuda_device();  // only in a build with CUDA

}  // namespace plait::devices
