#include "core/pool.h"

#include <pthread.h>

#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>

#include "core/cores.h"
#include "core/error.h"
#include "core/memory.h"
#include "core/range.h"

namespace plait::core {
namespace {

// Long enough to bridge the gap between a model's calls, short enough not to be missed by others.
constexpr auto kSpinTime = std::chrono::microseconds(200);

// Whoever does share i first hands out shares kFanOut * i + 1 and on. So a job reaches 73 threads
// in two steps, and no thread wakes or waits for more than a few.
constexpr int64_t kFanOut = 8;

class Worker;

struct Job {
  void run_share(int64_t share) const;

  plait_task task;
  void* argument;
  std::deque<Worker>& workers;  // the first has share 1
  int64_t shares;
};

// One thread and its mailbox. Share i of every job goes to worker i, whose cache still holds the
// weights that the same share read in the last call.
class alignas(kCacheLine) Worker {
 public:
  Worker() {
    std::thread([this] { serve(); }).detach();
  }

  void post(const Job& job, int64_t share) {
    job_ = &job;
    share_ = share;
    publish(State::kPosted);
  }

  // Whoever asks first does the share, so a worker that is slow to wake delays nobody.
  bool try_to_work() {  // NOLINT(misc-no-recursion): as deep as the tree
    State expected = State::kPosted;
    if (!state_.compare_exchange_strong(expected, State::kRunning)) return false;
    job_->run_share(share_);
    publish(State::kIdle);
    return true;
  }

  void join() { await(State::kIdle); }

 private:
  enum class State : uint8_t { kIdle, kPosted, kRunning };

  [[noreturn]] void serve() {
    for (;;) {
      await(State::kPosted);
      try_to_work();
    }
  }

  void publish(State state) {
    state_.store(state);
    if (sleepers_.load() > 0) {
      const std::scoped_lock lock(mutex_);
      ++wake_ups_;
      changed_.notify_all();
    }
  }

  // After any wake-up it spins again, even if the share was taken meanwhile: more are coming.
  void await(State wanted) {
    while (!spin_until(wanted)) {
      std::unique_lock lock(mutex_);
      const uint64_t seen = wake_ups_;
      ++sleepers_;
      changed_.wait(lock, [&] { return wake_ups_ != seen || state_.load() == wanted; });
      --sleepers_;
    }
  }

  [[nodiscard]] bool spin_until(State wanted) const {
    if (state_.load() == wanted) return true;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int spin = 0; spin < 256; ++spin) {
        if (state_.load() == wanted) return true;
        relax();
      }
      std::this_thread::yield();  // the thread that we wait for may need this core
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  std::atomic<State> state_ = State::kIdle;
  std::atomic<int> sleepers_ = 0;
  const Job* job_ = nullptr;
  int64_t share_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t wake_ups_ = 0;
};

void Job::run_share(int64_t share) const {  // NOLINT(misc-no-recursion): likewise
  const Range next = up_to(kFanOut * share + 1, kFanOut, shares);
  for (int64_t i = next.begin; i < next.end; ++i) workers[i - 1].post(*this, i);
  task(share, share + 1, argument);
  for (int64_t i = next.begin; i < next.end; ++i) workers[i - 1].try_to_work();
  for (int64_t i = next.begin; i < next.end; ++i) workers[i - 1].join();
}

class Pool {
 public:
  void run(int64_t count, plait_task task, void* argument) {
    if (busy_.exchange(true)) {
      task(0, count, argument);
      return;
    }
    const int64_t helpers = hire(count - 1);
    Job{task, argument, workers_, helpers + 1}.run_share(0);
    if (helpers + 1 < count) task(helpers + 1, count, argument);
    busy_.store(false);
  }

 private:
  // A system that refuses more threads gets the same result from fewer.
  int64_t hire(int64_t wanted) noexcept {
    try {
      while (std::ssize(workers_) < wanted) workers_.emplace_back();
      return wanted;
    } catch (const std::exception&) {
      return std::ssize(workers_);
    }
  }

  std::atomic<bool> busy_ = false;
  std::deque<Worker> workers_;
};

// Never destroyed: its threads may outlive main. A forked child has none of them, so starts anew.
std::atomic<Pool*> the_pool = nullptr;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { the_pool = nullptr; });

std::atomic<int> thread_count = 0;
std::atomic<int> most_default_threads = PLAIT_MAX_THREADS;
std::atomic<bool> is_count_chosen = false;

int default_threads() {
  const char* setting = std::getenv("PLAIT_NUM_THREADS");
  if (setting == nullptr || *setting == '\0')
    return std::min(usable_cores(), most_default_threads.load());
  const std::string_view text = setting;
  int threads = 0;
  const char* end = std::from_chars(text.begin(), text.end(), threads).ptr;
  require(end == text.end() && threads >= 1 && threads <= PLAIT_MAX_THREADS,
          "PLAIT_NUM_THREADS is '", text, "'; expected a whole number from 1 to ",
          PLAIT_MAX_THREADS);
  return threads;
}

}  // namespace

int pool_threads() {
  int threads = thread_count.load();
  if (threads != 0) return threads;
  const int usual = default_threads();
  return thread_count.compare_exchange_strong(threads, usual) ? usual : threads;
}

void set_pool_threads(int threads) {
  is_count_chosen = true;
  thread_count = threads;
}

void limit_default_threads(int threads) {
  if (threads >= most_default_threads) return;
  most_default_threads = threads;
  if (!is_count_chosen) thread_count = 0;
}

void run_on_pool(int64_t count, plait_task task, void* argument) {
  Pool* pool = the_pool.load();
  if (pool == nullptr) {
    auto fresh = std::make_unique<Pool>();
    if (the_pool.compare_exchange_strong(pool, fresh.get())) pool = fresh.release();
  }
  pool->run(count, task, argument);
}

}  // namespace plait::core
