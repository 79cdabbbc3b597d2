// Measures the machine's bandwidth and arithmetic peak: the best that any probe reaches.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "core/memory.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"

namespace plait::cpu {
namespace {

constexpr int64_t kTaskFloats = 1 << 19;
constexpr int64_t kMemoryTasks = 256;  // 512 MiB in all, beyond the caches that one socket has
constexpr int kRuns = 3;

// The median of a few runs, as the benchmarks take for the kernels.
template <class Body>
double tasks_per_second(int64_t tasks, const core::Executor& executor, const Body& body) {
  std::array<double, kRuns> seconds{};
  for (double& elapsed : seconds) {
    const auto start = std::chrono::steady_clock::now();
    executor.for_each(tasks, executor.threads(), [&](int64_t task, int64_t) { body(task); });
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return static_cast<double>(tasks) / seconds[kRuns / 2];
}

double bandwidth(plait_limit limit, const core::Executor& executor) {
  const Kernels& kernel = kernels();
  const int64_t task_bytes = kTaskFloats * 4;
  const core::Buffer buffer = core::allocate(kMemoryTasks * task_bytes);
  const auto part = [&](int64_t task) {
    return reinterpret_cast<float*>(buffer.get()) + task * kTaskFloats;
  };
  executor.for_each(kMemoryTasks, executor.threads(),
                    [&](int64_t task, int64_t) { std::memset(part(task), 1, task_bytes); });
  double best = 0;
  for (const int64_t ways : {1, 4}) {
    if (limit == PLAIT_LIMIT_READ) {
      best = std::max(best, tasks_per_second(kMemoryTasks, executor, [&](int64_t task) {
                        kernel.probe_read(part(task), kTaskFloats, ways);
                      }));
      continue;
    }
    const int64_t parts = limit == PLAIT_LIMIT_COPY ? 2 : 1;
    for (const bool bypass_cache : {false, true}) {
      const double rate = tasks_per_second(kMemoryTasks / parts, executor, [&](int64_t task) {
        const float* const from = parts == 2 ? part(kMemoryTasks / 2 + task) : nullptr;
        kernel.probe_copy(from, part(task), kTaskFloats, ways, bypass_cache);
      });
      best = std::max(best, static_cast<double>(parts) * rate);
    }
  }
  return best * task_bytes;
}

double fork_joins_per_second(const core::Executor& executor) {
  std::array<double, 1001> seconds{};
  for (double& elapsed : seconds) {
    // Each task outlasts the others' start, or else the caller would do them all itself.
    constexpr std::chrono::duration<double> kTask(10e-6);
    const auto start = std::chrono::steady_clock::now();
    executor.for_each(executor.threads(), executor.threads(), [&](int64_t, int64_t) {
      const auto begin = std::chrono::steady_clock::now();
      while (std::chrono::steady_clock::now() - begin < kTask) {
      }
    });
    elapsed =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start - kTask).count();
  }
  std::ranges::sort(seconds);
  return 1 / seconds[seconds.size() / 2];
}

}  // namespace

double measure_limit(plait_limit limit, const core::Executor& executor) {
  if (limit == PLAIT_LIMIT_FORK_JOIN) return fork_joins_per_second(executor);
  if (limit != PLAIT_LIMIT_FP32) return bandwidth(limit, executor);
  constexpr int64_t kMultiplyAdds = 1 << 25;
  const auto probe = kernels().probe_arithmetic;
  return 2.0 * kMultiplyAdds *
         tasks_per_second(int64_t{32} * executor.threads(), executor,
                          [&](int64_t) { probe(kMultiplyAdds); });
}

}  // namespace plait::cpu
