// The clock of a wait for other ranks: how long to spin, when to look for failures, and the
// timeout.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace plait::comm {

// When a wait gives up: after so many seconds, or when the caller interrupts it.
struct Timeout {
  [[nodiscard]] bool is_interrupted() const {
    return interrupted != nullptr && interrupted(state) != 0;
  }
  // Another thread may change the limit during a wait.
  [[nodiscard]] std::atomic_ref<double> limit() const { return std::atomic_ref(seconds); }

  mutable double seconds;
  int32_t (*interrupted)(void* state);  // or null
  void* state;
};

// "rank 3", or "ranks 1, 2".
std::string name_ranks(const std::vector<int>& ranks);

// One wait.
class Waiter {
 public:
  static constexpr std::chrono::milliseconds kCheckInterval{10};

  explicit Waiter(const Timeout& timeout) : timeout_(timeout) {}

  // For what has to be polled: it soon yields, and later naps. Returns `is_check_due()`.
  bool pause();
  // For what can wake a sleeper: it spins a moment, or returns false once sleeping is cheaper.
  bool spin();
  // Whether it is time for `check` and any other slow test.
  bool is_check_due();

  // Throws if the caller has interrupted the wait, or if it has timed out.
  void check(const std::vector<int>& missing) const;

 private:
  using Clock = std::chrono::steady_clock;

  Clock::duration elapsed();

  const Timeout& timeout_;
  int polls_ = 0;
  Clock::time_point start_, last_check_;
};

}  // namespace plait::comm
