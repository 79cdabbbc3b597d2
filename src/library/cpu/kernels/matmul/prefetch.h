// Fetches what will be packed next while the tiles compute, a little in each, so that packing never
// waits for memory. The hardware cannot: a part is many short runs, far apart.
#pragma once

#include "cpu/kernels/matmul/loaders.h"

namespace plait::cpu::PLAIT_ISA {

// The cache lines that one tile fetches.
struct PrefetchList {
  static constexpr int64_t kMost = 128;

  // Those beyond `count` are earlier ones, or null, and do no harm.
  const std::byte* lines[kMost] = {};
  int64_t count = 0;
};

class PanelPrefetcher {
 public:
  PanelPrefetcher() = default;

  // Spreads `part` over `tiles` calls of `add_share_to`.
  template <class T>
  PanelPrefetcher(const Submatrix<T>& part, int64_t tiles)
      : stride_(part.stride * int64_t{sizeof(T)}),
        runs_(part.is_along_k ? part.lines : part.depth) {
    const auto* const start = reinterpret_cast<const std::byte*>(part.data);
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % 64);
    int64_t bytes = (part.is_along_k ? part.depth : part.lines) * int64_t{sizeof(T)};
    if (part.panel_stride != 0) {  // a run in each panel
      bytes = part.depth * stride_;
      stride_ = part.panel_stride * int64_t{sizeof(T)};
      runs_ = core::divide_up(part.lines, kPanelUnit);
    }
    run_ = start - skew;
    run_lines_ = core::divide_up(skew + bytes, 64);
    if (stride_ == bytes) {  // one long run
      run_lines_ = core::divide_up(skew + runs_ * bytes, 64);
      runs_ = 1;
    }
    share_ = core::divide_up(runs_ * run_lines_, tiles);
  }

  PLAIT_INLINE void add_share_to(PrefetchList& prefetches) {
    int64_t count = prefetches.count;
    for (const int64_t end = core::min(count + share_, PrefetchList::kMost);
         count < end && runs_ > 0;) {
      const int64_t taken = core::min(end - count, run_lines_ - line_);
      for (int64_t k = 0; k < taken; ++k) prefetches.lines[count + k] = run_ + (line_ + k) * 64;
      count += taken;
      line_ += taken;
      if (line_ < run_lines_) break;
      line_ = 0;
      run_ += stride_;
      --runs_;
    }
    prefetches.count = count;
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t stride_ = 0;
  int64_t runs_ = 0;
  int64_t run_lines_ = 0;
  int64_t line_ = 0;
  int64_t share_ = 0;
};

// Calls step() `steps` times, and issues the prefetches on the way.
template <int kLinesPerStep, class Step>
PLAIT_INLINE void run_steps(int64_t steps, const PrefetchList& prefetches, const Step& step) {
  const std::byte* const* next = prefetches.lines;
  const int64_t busy = core::min(core::divide_up(prefetches.count, kLinesPerStep), steps);
  for (const auto* const end = next + busy * kLinesPerStep; next != end;) {
    PLAIT_UNROLL
    for (int k = 0; k < kLinesPerStep; ++k) prefetch(*next++);
    step();
  }
  for (steps -= busy; steps > 0; --steps) step();
}

}  // namespace plait::cpu::PLAIT_ISA
