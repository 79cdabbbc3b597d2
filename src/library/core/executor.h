// Shares numbered tasks out among the caller's threads, or else the pool's.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/error.h"
#include "core/float_mode.h"
#include "core/plan.h"
#include "core/pool.h"
#include "core/range.h"

namespace plait::core {

class Executor {
 public:
  Executor() : threads_(pool_threads()) {}
  explicit Executor(const plait_executor& theirs) : theirs_(&theirs), threads_(theirs.threads) {}

  [[nodiscard]] int threads() const { return threads_; }

  // Calls body(task, worker) for each task, on at most `workers` threads. No two calls that run at
  // once have the same worker, so it can index workspace. Worker w starts with task w, which
  // keeps a repeated call's data in the same caches; later tasks go to whoever is free.
  template <class Body>
  void for_each(int64_t tasks, int64_t workers, const Body& body) const {
    workers = min(workers, tasks);
    std::atomic<int64_t> next = workers;
    auto work = [&](int64_t begin, int64_t end) {
      const DefaultFloatMode mode;
      for (int64_t worker = begin; worker < end; ++worker) {
        for (int64_t task = worker; task < tasks;
             task = tasks == workers ? tasks : next.fetch_add(1, std::memory_order_relaxed)) {
          body(task, worker);
        }
      }
    };
    const plait_task trampoline = [](int64_t begin, int64_t end, void* argument) {
      (*static_cast<decltype(work)*>(argument))(begin, end);
    };
    if (workers <= 1) {
      work(0, workers);
    } else if (theirs_ == nullptr) {
      run_on_pool(workers, trampoline, &work);
    } else if (const int code = theirs_->run(theirs_->state, workers, trampoline, &work)) {
      fail(PLAIT_RUNTIME_ERROR, "the executor's run function returned ", code);
    }
  }

 private:
  const plait_executor* theirs_ = nullptr;
  int threads_;
};

// What a plait_context asks for.
struct Context {
  // Planners call this for each knob that they settle.
  void record(int64_t Plan::* knob, int64_t value) const {
    if (chosen != nullptr) chosen->*knob = value;
  }

  Executor executor;
  void* stream = nullptr;
  const plait_allocator* allocator = nullptr;
  Plan plan{};
  Plan* chosen = nullptr;  // the tuner's, which wants to know what became of its plan
};

}  // namespace plait::core
