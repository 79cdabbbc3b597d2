// Where the threads of a fork-join meet between two steps.
//
// It is no barrier, as an executor may run tasks one after another. Whoever completes the first
// step sees to all of the second. The others take their own share of it if they are still there.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "core/cores.h"
#include "core/memory.h"

namespace plait::core {

class Meeting {
 public:
  static constexpr int64_t kMostShares = 64;

  explicit Meeting(int64_t parts) : unstarted_(parts), unfinished_(parts) {}

  template <class First, class Second>
  void attend(int64_t part, int64_t shares, bool can_wait, const First& first,
              const Second& second) {
    can_wait &= shares > 1;
    if (can_wait) unstarted_.fetch_sub(1, std::memory_order_relaxed);
    first();
    if (unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      for (int64_t k = 0; k < shares; ++k) {
        if (const int64_t share = (part + k) % shares; claim(share)) second(share);
      }
    } else if (can_wait && part < shares && wait() && claim(part)) {
      second(part);
    }
  }

 private:
  // Only for threads that are at work, and not for long, as one of them may have lost its core.
  [[nodiscard]] bool wait() const {
    for (int spin = 0; spin < 2000 && unstarted_.load(std::memory_order_relaxed) == 0; ++spin) {
      if (unfinished_.load(std::memory_order_acquire) == 0) return true;
      relax();
    }
    return false;
  }

  bool claim(int64_t share) {
    const uint64_t bit = uint64_t{1} << share;
    return (claimed_.load(std::memory_order_relaxed) & bit) == 0 &&
           (claimed_.fetch_or(bit, std::memory_order_relaxed) & bit) == 0;
  }

  std::atomic<int64_t> unstarted_, unfinished_;
  std::atomic<uint64_t> claimed_ = 0;
  // To a line of its own. nvcc cannot construct a class with alignas in place.
  [[maybe_unused]] std::array<std::byte, kCacheLine - 24> padding_;
};

}  // namespace plait::core
