// Fetches what will be packed next while the tiles compute, a little in each, so that packing never
// waits for memory. The hardware cannot: a patch is many short runs, far apart.
#pragma once

#include "cpu/kernels/matmul/words.h"

namespace plait::cpu::PLAIT_ISA {

// The cache lines that one tile fetches.
struct Errands {
  static constexpr int64_t kMost = 128;

  // Those beyond `count` are earlier ones, or null, and do no harm.
  const std::byte* lines[kMost] = {};
  int64_t count = 0;
};

class Upcoming {
 public:
  Upcoming() = default;

  // Spreads `patch` over `tiles` calls of `deal`.
  template <class T>
  Upcoming(const Patch<T>& patch, int64_t tiles)
      : stride_(patch.stride * int64_t{sizeof(T)}),
        runs_(patch.is_along_k ? patch.lines : patch.depth) {
    const auto* const start = reinterpret_cast<const std::byte*>(patch.data);
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % 64);
    const int64_t bytes = (patch.is_along_k ? patch.depth : patch.lines) * int64_t{sizeof(T)};
    run_ = start - skew;
    run_lines_ = core::divide_up(skew + bytes, 64);
    if (stride_ == bytes) {  // one long run
      run_lines_ = core::divide_up(skew + runs_ * bytes, 64);
      runs_ = 1;
    }
    share_ = core::divide_up(runs_ * run_lines_, tiles);
  }

  PLAIT_INLINE void deal(Errands& errands) {
    int64_t count = errands.count;
    for (const int64_t end = core::smaller(count + share_, Errands::kMost);
         count < end && runs_ > 0;) {
      const int64_t taken = core::smaller(end - count, run_lines_ - line_);
      for (int64_t k = 0; k < taken; ++k) errands.lines[count + k] = run_ + (line_ + k) * 64;
      count += taken;
      line_ += taken;
      if (line_ < run_lines_) break;
      line_ = 0;
      run_ += stride_;
      --runs_;
    }
    errands.count = count;
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t stride_ = 0;
  int64_t runs_ = 0;
  int64_t run_lines_ = 0;
  int64_t line_ = 0;
  int64_t share_ = 0;
};

// Calls step() `steps` times, and runs the errands on the way.
template <int kErrandsPerStep, class Step>
PLAIT_INLINE void run_steps(int64_t steps, const Errands& errands, const Step& step) {
  const std::byte* const* next = errands.lines;
  const int64_t busy = core::smaller(core::divide_up(errands.count, kErrandsPerStep), steps);
  for (const auto* const end = next + busy * kErrandsPerStep; next != end;) {
    PLAIT_UNROLL
    for (int k = 0; k < kErrandsPerStep; ++k) prefetch(*next++);
    step();
  }
  for (steps -= busy; steps > 0; --steps) step();
}

}  // namespace plait::cpu::PLAIT_ISA
