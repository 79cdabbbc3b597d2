// The heuristics that share a call out among threads. None of them can change a result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/executor.h"
#include "cpu/jobs.h"

namespace plait::cpu {

// Handing work to a thread costs about as much as moving this many bytes through its cache.
inline constexpr int64_t kBytesPerWorker = 64 << 10;

inline int64_t workers_for(int64_t bytes, const core::Executor& executor) {
  return std::clamp<int64_t>(bytes / kBytesPerWorker, 1, executor.threads());
}

// A call that moves this much would push its own output out of the caches before anyone read it,
// so it writes past them, and saves reading each line first.
inline bool should_bypass_cache(int64_t bytes) { return bytes >= int64_t{24} << 20; }

struct Split {
  int64_t tasks;
  int64_t workers;
};

// For work that can be cut anywhere between `units`. Long calls get several tasks for each
// worker, so that a core that is slowed by a neighbour does less of them.
inline Split split_evenly(int64_t units, int64_t bytes, const core::Context& context) {
  if (context.blocks > 0 && context.blocks <= units) {
    return {context.blocks, core::smaller(context.blocks, context.executor.threads())};
  }
  const int64_t workers = core::smaller(workers_for(bytes, context.executor), units);
  const int64_t rounds = std::clamp<int64_t>(bytes / workers >> 21, 1, 16);
  return {core::smaller(workers * rounds, units), workers};
}

struct PrePlan {
  int64_t block_tokens;  // go through the projection together, and stay in cache for the mix
  int64_t blocks;
  int64_t column_shares;  // above 1, threads share each block's chunks, and meet before the mix
  int64_t workers;
};

inline PrePlan plan_pre(int64_t tokens, int64_t chunks, int64_t bytes_per_token,
                        int64_t group_tokens, const core::Context& context) {
  // Two groups halve the traffic in fn. More would push the streams out before the mix.
  const int64_t most_tokens = 2 * group_tokens;
  const bool is_given = context.blocks > 0 && context.blocks <= tokens * chunks;
  const int64_t workers =
      is_given ? core::smaller(context.blocks, context.executor.threads())
               : workers_for(core::smaller(tokens, 1 << 20) * bytes_per_token, context.executor);
  // With under a group for each worker, sharing out tokens would make each one read all of fn.
  const int64_t shares =
      core::smaller(core::divide_up(workers, core::divide_up(tokens, group_tokens)), chunks);
  const int64_t teams = core::divide_up(workers, shares);
  const int64_t rounds = core::divide_up(tokens, teams * most_tokens);
  const int64_t even_block = core::divide_up(tokens, teams * rounds);
  const int64_t block = core::smaller(core::round_up(even_block, group_tokens / 2), tokens);
  return {block, core::divide_up(tokens, block), shares, workers};
}

}  // namespace plait::cpu
