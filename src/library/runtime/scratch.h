// Memory for activations. It belongs to the model and not to a thread, as threads take turns to
// step.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/memory.h"
#include "core/range.h"

namespace plait::runtime {

class Scratch {
 public:
  // Uninitialised, and valid until `reset`.
  template <class T>
  T* take(int64_t count) {
    const int64_t bytes = core::round_up(count * int64_t{sizeof(T)}, core::kCacheLine);
    used_ += bytes;
    std::byte* const memory = used_ <= capacity_ && block_
                                  ? block_.get() + used_ - bytes
                                  : overflow_.emplace_back(core::allocate(bytes)).get();
    return reinterpret_cast<T*>(memory);
  }

  // The block grows to what was last needed, so a repeated step allocates nothing.
  void reset() {
    const int64_t needed = std::exchange(used_, 0);
    if (overflow_.empty()) return;
    overflow_.clear();
    block_.reset();
    capacity_ = std::max(capacity_, needed + needed / 16);
    block_ = core::allocate(capacity_);
  }

 private:
  core::Buffer block_;
  std::vector<core::Buffer> overflow_;
  int64_t capacity_ = 0, used_ = 0;
};

}  // namespace plait::runtime
