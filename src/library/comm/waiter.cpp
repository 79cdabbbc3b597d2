#include "comm/waiter.h"

#include <thread>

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

// It yields early, as ranks may outnumber the cores, and the one that is awaited may need this one.
bool Waiter::pause() {
  constexpr int kSpins = 64;
  if (spins_ < kSpins) {
    if (++spins_ == kSpins) start_ = last_check_ = Clock::now();
    return false;
  }
  const Clock::time_point now = Clock::now();
  if (now - start_ < 2ms) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(now - start_ < 100ms ? 20us : 1000us);
  }
  if (now - last_check_ < 10ms) return false;
  last_check_ = now;
  return true;
}

void Waiter::check(const std::vector<int>& missing) const {
  if (timeout_.is_interrupted()) {
    core::fail(PLAIT_RUNTIME_ERROR, "interrupted while waiting for ", name_ranks(missing));
  }
  if (std::chrono::duration<double>(Clock::now() - start_).count() > timeout_.seconds) {
    core::fail(PLAIT_RUNTIME_ERROR, "timed out after ", timeout_.seconds, " s of waiting for ",
               name_ranks(missing));
  }
}

}  // namespace plait::comm
