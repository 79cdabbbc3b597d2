#include "common/device.h"

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "plait/plait.hpp"

namespace plait::devices {
namespace {

class Cpu final : public Device {
 public:
  [[nodiscard]] plait_device kind() const override { return PLAIT_CPU; }

  [[nodiscard]] std::shared_ptr<void> select(int /*index*/) const override { return nullptr; }

  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes) const override {
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, bytes) != 0) return nullptr;
    return {memory, std::free};
  }
  void copy(void* to, const void* from, size_t bytes) const override {
    if (bytes > 0) std::memmove(to, from, bytes);
  }
  void fill(void* memory, int value, size_t bytes) const override {
    if (bytes > 0) std::memset(memory, value, bytes);
  }
  [[nodiscard]] bool holds(const void* memory, const void* expected, size_t bytes) const override {
    return bytes == 0 || std::memcmp(memory, expected, bytes) == 0;
  }

  void synchronize() const override {}
  [[nodiscard]] Mark mark() const override { return std::make_shared<Time>(Time::clock::now()); }
  [[nodiscard]] float milliseconds_between(const Mark& start, const Mark& end) const override {
    const auto time = [](const Mark& mark) { return *static_cast<Time*>(mark.get()); };
    return std::chrono::duration<float, std::milli>(time(end) - time(start)).count();
  }

 private:
  using Time = std::chrono::steady_clock::time_point;
};

}  // namespace

const Device& device(plait_device kind) {
  static const auto* const kCpu = new Cpu;  // outlives static destructors, which may free memory
  if (kind == PLAIT_CPU) return *kCpu;
#ifdef PLAIT_CUDA_ARCHITECTURES
  if (cuda_info().devices > 0) return cuda_device();
#endif
  throw std::runtime_error(std::string("the device is cuda, but ") + cuda_info().problem);
}

}  // namespace plait::devices
