// The heuristics that cut a pre up for the threads. None of them can change a result.
#pragma once

#include "cpu/kernels.h"
#include "cpu/plan.h"

namespace plait::cpu {

// Threads share the chunks of at most this many tokens, all of whose sums must be kept.
inline constexpr int64_t kMostSplitTokens = 256;
inline constexpr int64_t kMostBlockTokens = 256;
// Of a worker's copy of its block's streams.
inline constexpr int64_t kMostCopyBytes = 2 << 20;

// The streams of a copy are skewed, so that they fall into different cache sets.
inline int64_t copy_stride(const PreJob& job) { return core::round_up(job.mix.width, 32) + 544; }

inline int64_t copy_bytes_per_token(const PreJob& job) {
  return job.mix.streams * copy_stride(job) * core::size_of(job.mix.x.dtype);
}

struct PrePlan {
  int64_t block_tokens;  // go through the projection together, and stay in cache for the mix
  int64_t blocks;
  // Threads may share each block's chunks, and fn's rows. They then meet before the mix.
  int64_t column_shares, row_shares;
  int64_t workers;
  // The fused post writes past the cache, and the worker goes on with a copy of its own.
  bool streams_out;
};

inline PrePlan plan_pre(const PreJob& job, int64_t tokens, const Kernels& kernel,
                        const core::Context& context) {
  using core::divide_up;
  using core::knob_or;
  const Plan& plan = context.plan;
  const int64_t group_tokens = kernel.group_tokens;
  const int64_t chunks = chunks_of(job);
  const int64_t values = core::min(tokens, 1 << 20) * job.mix.streams * job.mix.width;
  const int64_t asked = knob_or(plan.workers, plan.blocks <= tokens * chunks ? plan.blocks : 0);
  // The first thread that joins in costs a fork-join. Each further one costs far less.
  const int64_t work = values * (job.logits + 4);
  const int64_t wanted = work < kBytesPerWorker ? 1 : workers_for(10 * work, context.executor);
  const int64_t workers = core::min(knob_or(asked, wanted), context.executor.threads());

  // With under a group for each worker, sharing out tokens would make each one read all of fn. So
  // chunks are shared out first, then smaller groups, and fn's rows last.
  int64_t fewest_tokens = group_tokens;
  while (fewest_tokens > 1 && divide_up(tokens, fewest_tokens) * chunks < workers)
    fewest_tokens /= 2;
  const int64_t shares = core::min(knob_or(tokens <= kMostSplitTokens ? plan.split_k : 0,
                                           divide_up(workers, divide_up(tokens, fewest_tokens))),
                                   chunks);
  const int64_t token_shares = divide_up(workers, shares);

  // Two groups halve the traffic in fn, if their streams stay in the cache. With many streams it is
  // fn that does not, and it counts for more.
  const bool is_fn_large = job.logits * job.mix.streams * job.mix.width * 4 > 8 << 20;
  const int64_t groups = is_fn_large                                                          ? 8
                         : 2 * group_tokens * copy_bytes_per_token(job) <= kMostCopyBytes / 2 ? 2
                                                                                              : 1;
  const int64_t most_tokens =
      core::min(knob_or(plan.block_rows, groups * group_tokens), kMostBlockTokens);
  const int64_t even_block =
      divide_up(tokens, token_shares * divide_up(tokens, token_shares * most_tokens));
  const int64_t unit = even_block > group_tokens / 2 ? group_tokens / 2 : 1;
  const int64_t block = core::min(core::round_up(even_block, unit), tokens);
  const int64_t blocks = divide_up(tokens, block);

  // Where the post is in place, a thread that repeated it might find its inputs overwritten.
  const PostJob* const post = job.first;
  const bool is_in_place = post != nullptr && post->out.data == post->x.data;
  const bool can_copy = !is_in_place && block * copy_bytes_per_token(job) <= kMostCopyBytes;
  const int64_t row_shares =
      post == nullptr || can_copy
          ? std::clamp<int64_t>(workers / (blocks * shares), 1, divide_up(job.logits, 3))
          : 1;
  const int64_t bytes = kernel.stores_whole_lines ? values * core::size_of(job.mix.x.dtype) : 0;
  const bool streams_out = post != nullptr && can_copy && shares * row_shares == 1 &&
                           post->streams == 4 && post->comb.data != nullptr &&
                           suits_bypassing(post->out, post->width) &&
                           should_bypass_cache(bytes, context, kStreamsPastCache);
  context.record(&Plan::block_rows, block);
  context.record(&Plan::split_k, shares);
  context.record(&Plan::workers, workers);
  return {block, blocks, shares, row_shares, workers, streams_out};
}

}  // namespace plait::cpu
