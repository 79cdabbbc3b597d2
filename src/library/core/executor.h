// Shares numbered tasks out among the caller's threads, or else the pool's.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "core/error.h"
#include "core/float_mode.h"
#include "core/meeting.h"
#include "core/memory.h"
#include "core/plan.h"
#include "core/pool.h"
#include "core/range.h"

namespace plait::core {

// An executor that is handed the tasks themselves, and runs them one by one on the calling thread.
// A plait_executor is handed only the workers, which then share the tasks out among themselves.
class SerialExecutor {
 public:
  SerialExecutor() = default;
  SerialExecutor(const SerialExecutor&) = delete;
  SerialExecutor& operator=(const SerialExecutor&) = delete;
  virtual ~SerialExecutor() = default;

  // A fork-join, or the second step of one.
  virtual void run(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& body,
                   bool is_second_step) = 0;
};

class Executor {
 public:
  Executor() : threads_(pool_threads()) {}
  explicit Executor(const plait_executor& theirs) : theirs_(&theirs), threads_(theirs.threads) {}
  Executor(SerialExecutor& serial, int threads) : serial_(&serial), threads_(threads) {}

  [[nodiscard]] int threads() const { return threads_; }

  // Calls body(task, worker) for each task, on at most `workers` threads. No two calls that run at
  // once have the same worker, so it can index workspace. Worker w starts with task w, which
  // keeps a repeated call's data in the same caches; later tasks go to whoever is free.
  template <class Body>
  void for_each(int64_t tasks, int64_t workers, const Body& body) const {
    workers = min(workers, tasks);
    if (serial_ != nullptr) {
      const DefaultFloatMode mode;
      // One workspace serves all, and so stays in the cache as each worker's own would.
      return serial_->run(tasks, workers, [&](int64_t task) { body(task, 0); }, false);
    }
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

  // Two steps in one fork-join. It calls first(group, part, worker) for each part of each group,
  // and once a group is complete, second(group, share, worker) for each of its shares.
  template <class First, class Second>
  void for_each_then(int64_t groups, int64_t parts, int64_t shares, int64_t workers,
                     const First& first, const Second& second) const {
    if (serial_ != nullptr) {
      for_each(groups * parts, workers,
               [&](int64_t task, int64_t worker) { first(task / parts, task % parts, worker); });
      const DefaultFloatMode mode;
      serial_->run(
          groups * shares, min(workers, groups * shares),
          [&](int64_t task) { second(task / shares, task % shares, 0); }, true);
      return;
    }
    Workspace workspace;
    auto* const meetings =
        reinterpret_cast<Meeting*>(workspace.bytes(groups * int64_t{sizeof(Meeting)}));
    for (int64_t group = 0; group < groups; ++group) new (meetings + group) Meeting(parts);
    const bool can_wait = groups * parts <= workers;
    for_each(groups * parts, workers, [&](int64_t task, int64_t worker) {
      const int64_t group = task / parts;
      meetings[group].attend(
          task % parts, shares, can_wait, [&] { first(group, task % parts, worker); },
          [&](int64_t share) { second(group, share, worker); });
    });
  }

 private:
  const plait_executor* theirs_ = nullptr;
  SerialExecutor* serial_ = nullptr;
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
