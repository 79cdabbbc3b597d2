// The heuristics that share a call out among threads. None of them can change a result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/executor.h"
#include "cpu/jobs.h"

namespace plait::cpu {

using core::Plan;

// Handing work to a thread costs about as much as moving this many bytes through its cache.
inline constexpr int64_t kBytesPerWorker = 64 << 10;

inline int64_t workers_for(int64_t bytes, const core::Executor& executor) {
  return std::clamp<int64_t>(bytes / kBytesPerWorker, 1, executor.threads());
}

// A call that moves this much would push its own output out of the caches before anyone read it,
// so it writes past them, and saves reading each line first.
inline constexpr int64_t kBytesPastCache = 24 << 20;

inline bool should_bypass_cache(int64_t bytes, const core::Context& context,
                                int64_t from = kBytesPastCache) {
  const int64_t stores = core::knob_or(
      context.plan.stores, bytes >= from ? Plan::kStreamingStores : Plan::kCachedStores);
  context.record(&Plan::stores, stores);
  return stores == Plan::kStreamingStores;
}

// Stores past the cache are slow beside ordinary ones to the same line, as at a ragged row's ends.
inline bool suits_bypassing(const Rows& rows, int64_t width) {
  const int64_t size = core::size_of(rows.dtype);
  const auto offsets = reinterpret_cast<uintptr_t>(rows.data) |
                       (width | rows.token_stride | rows.stream_stride) * size;
  return offsets % core::kCacheLine == 0 || width * size >= 8 << 10;
}

// A whole sublayer runs between two posts, so streams of this size have left the cache by then.
inline constexpr int64_t kStreamsPastCache = 4 << 20;

struct Split {
  int64_t tasks;
  int64_t workers;
};

// For work that can be cut anywhere between `units`. Long calls get several tasks for each
// worker, so that a core that is slowed by a neighbour does less of them.
inline Split split_evenly(int64_t units, int64_t bytes, const core::Context& context) {
  int64_t tasks = context.plan.blocks;
  if (tasks == 0 || tasks > units) {
    const int64_t workers = core::min(workers_for(bytes, context.executor), units);
    tasks = core::min(workers * std::clamp<int64_t>(bytes / workers >> 21, 1, 16), units);
  }
  context.record(&Plan::blocks, tasks);
  return {tasks, core::min(tasks, context.executor.threads())};
}

}  // namespace plait::cpu
