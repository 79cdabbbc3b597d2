// Waits for other ranks: it spins at first, then yields, then sleeps, and ends at a timeout.
#pragma once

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

  double seconds;
  int32_t (*interrupted)(void* state);  // or null
  void* state;
};

// "rank 3", or "ranks 1, 2".
std::string name_ranks(const std::vector<int>& ranks);

// One wait. Call `pause` each time that what it waits for has not come.
class Waiter {
 public:
  explicit Waiter(const Timeout& timeout) : timeout_(timeout) {}

  // Returns true every few milliseconds, when it is time for `check` and any other slow test.
  bool pause();

  // Throws if the caller has interrupted the wait, or if it has timed out.
  void check(const std::vector<int>& missing) const;

 private:
  using Clock = std::chrono::steady_clock;

  const Timeout& timeout_;
  int spins_ = 0;
  Clock::time_point start_, last_check_;
};

}  // namespace plait::comm
