// Launches attention: cuts the queries into blocks that share a head of keys and values.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

// More rows widen the keys less often, but compute more of what their masks hide.
constexpr int64_t kBlockQueries = 64;
constexpr int64_t kMostScores = 1 << 20;  // of one block

Heads heads_of(const core::View& view, int64_t item) {
  if (!view) return {};
  return {view.data + item * view.strides[0] * core::size_of(view.dtype), view.dtype,
          view.strides[2], view.strides[1]};
}

}  // namespace

void attention(const core::AttentionCall& call, const core::Context& context) {
  if (call.out.count() == 0) return;
  const core::Executor& executor = context.executor;
  core::Workspace shared;
  const AdjacentRows q(call.q, executor), k(call.k, executor), v(call.v, executor);
  const AdjacentRows mask(call.mask, executor);
  const AdjacentRows out(call.out, executor, false);
  const int64_t queries = call.q.shape[2];
  const int64_t keys = call.k.shape[2];
  const int64_t kv_heads = call.k.shape[1];
  const int64_t reach = call.window > 0 ? call.window : keys + queries;
  const AttentionJob common = {{},
                               {},
                               {},
                               {},
                               {},
                               queries,
                               keys,
                               call.q.shape[3],
                               call.v.shape[3],
                               call.q.shape[1] / kv_heads,
                               as_fp32(call.sinks, shared, executor),
                               call.scale,
                               keys - queries - reach + 1,
                               keys - queries + (call.is_causal ? 1 : reach)};

  const int64_t pairs = call.q.shape[0] * kv_heads;
  const double work = static_cast<double>(call.out.count() + call.q.count()) *
                      static_cast<double>(core::min(keys, reach));
  const auto workers =
      static_cast<int64_t>(std::clamp<double>(work / (1 << 16), 1, executor.threads()));
  const int64_t most_rows = std::clamp<int64_t>(kMostScores / (keys + 1), 8, kBlockQueries);
  // With too few blocks for the threads, as in decoding, a group's heads are shared out too.
  const int64_t head_blocks =
      std::max(core::divide_up(common.group, most_rows),
               core::min(workers / (pairs * queries), core::divide_up(common.group, 8)));
  const int64_t heads = core::divide_up(common.group, head_blocks);
  const int64_t positions = core::min(
      most_rows / heads, core::divide_up(queries, core::divide_up(workers, pairs * head_blocks)));
  const int64_t position_blocks = core::divide_up(queries, positions);
  const int64_t tasks = pairs * head_blocks * position_blocks;
  const WorkerWorkspace workspace(core::min(workers, tasks),
                                  kernels().attention_floats(common, heads * positions));
  executor.for_each(tasks, workers, [&](int64_t task, int64_t worker) {
    const int64_t pair = task / position_blocks / head_blocks;
    AttentionJob job = common;
    for (const auto& [to, from] : {std::pair(&job.q, &q),
                                   {&job.k, &k},
                                   {&job.v, &v},
                                   {&job.mask, &mask},
                                   {&job.out, &out}}) {
      *to = heads_of(from->view, pair / kv_heads);
    }
    const Range own = core::share_of(job.group, head_blocks, task / position_blocks % head_blocks);
    const int64_t first_head = pair % kv_heads * job.group;
    // The last queries see the most keys, so they go first.
    const int64_t first = (position_blocks - 1 - task % position_blocks) * positions;
    kernels().attend(
        job,
        {core::up_to(first, positions, queries), {first_head + own.begin, first_head + own.end}},
        workspace[worker]);
  });
  if (out.view.data != call.out.data) copy_array(out.view, call.out, executor);
}

}  // namespace plait::cpu
