// Holds a thread to IEEE's default rounding and subnormals for a while.
#pragma once

#include <cstdint>

namespace plait::core {

// The mode belongs to each thread. If one flushed subnormals (torch.set_flush_denormal does that
// to its caller alone), a token's bits would depend on which thread happened to take it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(read()) {
    if ((saved_ & kUnusual) != 0) write(saved_ & ~kUnusual);
  }
  ~DefaultFloatMode() {
    if ((saved_ & kUnusual) != 0) write(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kUnusual = 0xe040;  // MXCSR: flush to zero, rounding, subnormal inputs
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kUnusual = 0x1c80000;  // FPCR: flush to zero, rounding, fp16 flush
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kUnusual = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*mode*/) {}
#endif

  uint64_t saved_;
};

}  // namespace plait::core
