#include "comm/waiter.h"

#include <algorithm>
#include <thread>

#include "core/cores.h"
#include "core/error.h"

namespace plait::comm {

using namespace std::chrono_literals;

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 16;
  std::string names = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t k = 0; k < ranks.size() && k < kMostNamed; ++k) {
    names += (k > 0 ? ", " : "") + std::to_string(ranks[k]);
  }
  return ranks.size() > kMostNamed ? names + " and more" : names;
}

// The clock starts only when it is needed, as most waits are over at once.
Waiter::Clock::duration Waiter::elapsed() {
  const Clock::time_point now = Clock::now();
  if (start_ == Clock::time_point()) start_ = last_check_ = now;
  return now - start_;
}

bool Waiter::pause() {
  constexpr int kQuickPolls = 64;  // beside a busy process, a yield costs a whole time slice
  if (polls_ < kQuickPolls) {
    ++polls_;
    return false;
  }
  if (const Clock::duration time = elapsed(); time < 2ms) {
    std::this_thread::yield();
  } else {
    // A nap adds at most a sixteenth to the wait. Each poll takes time from whatever shares the
    // core.
    std::this_thread::sleep_for(std::min<Clock::duration>(time / 16, 1ms));
  }
  return is_check_due();
}

// Waking an idle core can take a tenth of this.
bool Waiter::spin() {
  core::relax();
  return elapsed() < 1ms;
}

bool Waiter::is_check_due() {
  const Clock::duration time = elapsed();
  if (start_ + time - last_check_ < kCheckInterval) return false;
  last_check_ = start_ + time;
  return true;
}

void Waiter::check(const std::vector<int>& missing) const {
  if (timeout_.is_interrupted()) {
    core::fail(PLAIT_RUNTIME_ERROR, "interrupted while waiting for ", name_ranks(missing));
  }
  const double limit = timeout_.limit();
  if (std::chrono::duration<double>(Clock::now() - start_).count() > limit) {
    core::fail(PLAIT_RUNTIME_ERROR, "timed out after ", limit, " s of waiting for ",
               name_ranks(missing));
  }
}

}  // namespace plait::comm
