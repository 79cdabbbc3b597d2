// Fetches the next block of an operand while the present one is at work. The hardware cannot, as a
// block is many short pieces that lie far apart.
#pragma once

#include "cpu/kernels/product/formats.h"

namespace plait::cpu::PLAIT_ISA {

// Goes through `pieces` of memory, a few lines at each tick. All at once would stall the core.
class Prefetcher {
 public:
  Prefetcher() = default;

  PLAIT_INLINE Prefetcher(const std::byte* first, int64_t pieces, int64_t bytes, int64_t stride,
                          int64_t ticks)
      : next_(first), pieces_(pieces), bytes_(bytes), stride_(stride) {
    if (stride == bytes && pieces > 0) bytes_ *= std::exchange(pieces_, 1);
    end_ = first + bytes_;
    fetches_ = core::divide_up(pieces_ * core::divide_up(bytes_, kFetchBytes), ticks);
  }

  PLAIT_INLINE Prefetcher(const WeightMatrix& weight, Range columns, Range runs, int64_t ticks) {
    if (length(columns) <= 0) return;
    const std::byte* const first = weight.cell(columns.begin, runs.begin);
    const int64_t line = run_bytes(weight.format);
    const int64_t across = length(columns) * line;
    const int64_t groups = core::divide_up(length(columns), kGroupColumns);
    if (weight.run_stride == kGroupColumns * line) {  // a group's cells follow each other
      *this = {first, groups, length(runs) * weight.run_stride, weight.group_stride, ticks};
    } else if (weight.layout == WeightLayout::kAlongN) {
      *this = {first, length(runs) * kRun, across / kRun, weight.line_stride, ticks};
    } else if (weight.run_stride == line) {
      *this = {first, length(columns), length(runs) * line, weight.line_stride, ticks};
    } else {  // a run's cells follow each other
      *this = {first, length(runs), across, weight.run_stride, ticks};
    }
  }

  PLAIT_INLINE void tick() {
    const std::byte* next = next_;
    for (int64_t left = fetches_; left > 0; --left) {
      PLAIT_UNROLL
      for (int64_t at = 0; at < kFetchBytes; at += kLineBytes) prefetch(next + at);
      next += kFetchBytes;
      if (next < end_) [[likely]]
        continue;
      prefetch(end_ - 1);  // a piece may start anywhere in a line
      end_ += stride_;
      next = end_ - bytes_;
      if (--pieces_ == 0) left = fetches_ = 0;
    }
    next_ = next;
  }

 private:
  static constexpr int64_t kFetchBytes = 2 * kLineBytes;

  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;  // of this piece
  int64_t pieces_ = 0, bytes_ = 0, stride_ = 0;
  int64_t fetches_ = 0;  // at each tick
};

}  // namespace plait::cpu::PLAIT_ISA
