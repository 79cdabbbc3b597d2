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
inline bool should_bypass_cache(int64_t bytes, const core::Context& context) {
  const int64_t stores =
      core::knob_or(context.plan.stores,
                    bytes >= int64_t{24} << 20 ? Plan::kStreamingStores : Plan::kCachedStores);
  context.record(&Plan::stores, stores);
  return stores == Plan::kStreamingStores;
}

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

// Threads share the chunks of at most this many tokens, all of whose sums must be kept.
inline constexpr int64_t kMostSplitTokens = 256;
inline constexpr int64_t kMostBlockTokens = 256;

struct PrePlan {
  int64_t block_tokens;  // go through the projection together, and stay in cache for the mix
  int64_t blocks;
  int64_t column_shares;  // above 1, threads share each block's chunks, and meet before the mix
  int64_t workers;
};

inline PrePlan plan_pre(int64_t tokens, int64_t chunks, int64_t bytes_per_token,
                        int64_t group_tokens, const core::Context& context) {
  using core::divide_up;
  using core::knob_or;
  const Plan& plan = context.plan;
  // Two groups halve the traffic in fn. More would push the streams out before the mix.
  const int64_t most_tokens =
      core::min(knob_or(plan.block_rows, 2 * group_tokens), kMostBlockTokens);
  const int64_t asked = knob_or(plan.workers, plan.blocks <= tokens * chunks ? plan.blocks : 0);
  const int64_t workers = core::min(
      knob_or(asked, workers_for(core::min(tokens, 1 << 20) * bytes_per_token, context.executor)),
      context.executor.threads());
  // With under a group for each worker, sharing out tokens would make each one read all of fn.
  const int64_t shares = core::min(knob_or(tokens <= kMostSplitTokens ? plan.split_k : 0,
                                           divide_up(workers, divide_up(tokens, group_tokens))),
                                   chunks);
  const int64_t token_shares = divide_up(workers, shares);
  const int64_t even_block =
      divide_up(tokens, token_shares * divide_up(tokens, token_shares * most_tokens));
  const int64_t block = core::min(core::round_up(even_block, group_tokens / 2), tokens);
  context.record(&Plan::block_rows, block);
  context.record(&Plan::split_k, shares);
  context.record(&Plan::workers, workers);
  return {block, divide_up(tokens, block), shares, workers};
}

}  // namespace plait::cpu
