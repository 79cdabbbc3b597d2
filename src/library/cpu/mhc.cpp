// Launches the mHC kernels: stages the operands, borrows workspace, and shares out the work.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::Context;
using core::View;

void stage_post(Staging& staging, const core::PostCall& call, PostJob& job) {
  job.streams = call.out.shape[-2];
  job.width = call.out.shape[-1];
  staging.read(job.y, call.y);
  staging.read(job.x, call.x);
  staging.read_as_fp32(job.post, call.post);
  staging.read_as_fp32(job.comb, call.comb);
  staging.write(job.out, call.out);
}

void stage_mix_result(Staging& staging, const View& x, const View& u, const core::Norm& norm,
                      MixJob& job) {
  job.streams = x.shape[-2];
  job.width = x.shape[-1];
  job.norm_weight = staging.shared_vector(norm.weight);
  job.norm_eps = norm.eps;
  staging.write(job.u, u);
}

void launch_pre(const PreJob& job, int64_t tokens, const Context& context) {
  const Kernels& kernel = kernels();
  const int64_t chunks = chunks_of(job);
  const int64_t sums_per_token = chunks * sums_per_chunk(job);
  const int64_t bytes_per_token = (job.logits + 4) * job.mix.streams * job.mix.width * 2;
  const PrePlan plan = plan_pre(tokens, chunks, bytes_per_token, kernel.group_tokens, context);
  const WorkerWorkspace workspace(plan.workers,
                                  kernel.workspace_floats(job.mix.streams, job.logits));
  const auto block_at = [&](int64_t index) {
    return core::up_to(index * plan.block_tokens, plan.block_tokens, tokens);
  };

  if (plan.column_shares == 1) {
    const WorkerWorkspace sums(plan.workers, plan.block_tokens * sums_per_token);
    context.executor.for_each(plan.blocks, plan.workers, [&](int64_t task, int64_t worker) {
      const Range block = block_at(spread(task, plan.blocks, plan.workers));
      kernel.project(job, block, {0, chunks}, sums[worker], workspace[worker]);
      kernel.finish(job, block, sums[worker], workspace[worker]);
    });
    return;
  }

  // Only a few tokens for each worker come this way, so their sums are bounded.
  core::Workspace shared;
  float* const sums = shared.floats(tokens * sums_per_token);
  context.executor.for_each(
      plan.blocks * plan.column_shares, plan.workers, [&](int64_t task, int64_t worker) {
        const Range block = block_at(task / plan.column_shares);
        kernel.project(job, block,
                       core::share_of(chunks, plan.column_shares, task % plan.column_shares),
                       sums + block.begin * sums_per_token, workspace[worker]);
      });
  const int64_t finishers = core::min(plan.workers, tokens);
  context.executor.for_each(finishers, finishers, [&](int64_t task, int64_t worker) {
    const Range share = core::share_of(tokens, finishers, task);
    kernel.finish(job, share, sums + share.begin * sums_per_token, workspace[worker]);
  });
}

}  // namespace

void mix(const core::MixCall& call, const Context& context) {
  if (call.u.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 2, context.executor);
  MixJob job;
  staging.read(job.x, call.x);
  stage_mix_result(staging, call.x, call.u, call.norm, job);
  staging.read_as_fp32(job.pre, call.pre);
  if (!call.pre) {
    float* const equal_shares = staging.workspace().floats(job.streams);
    std::fill_n(equal_shares, job.streams, 1 / static_cast<float>(job.streams));
    job.pre.data = reinterpret_cast<std::byte*>(equal_shares);
  }
  const int64_t bytes_per_token = (bytes_of(call.x) + bytes_of(call.u)) / staging.tokens();
  const auto kernel = kernels().mix;
  staging.for_each_slab([&](int64_t tokens) {
    job.bypass_cache = !call.norm.weight && should_bypass_cache(tokens * bytes_per_token, context);
    for_each_rectangle(tokens, job.width, call.norm.weight ? job.width : kStrip,
                       tokens * bytes_per_token, 0, context,
                       [&](Range rows, Range columns, float*) { kernel(job, rows, columns); });
  });
}

void post(const core::PostCall& call, const Context& context) {
  if (call.out.count() == 0) return;
  Staging staging(call.out, call.out.rank() - 2, context.executor);
  PostJob job;
  stage_post(staging, call, job);
  const int64_t bytes_per_token =
      (bytes_of(call.y) + bytes_of(call.x) + bytes_of(call.out)) / staging.tokens();
  const Kernels& kernel = kernels();
  staging.for_each_slab([&](int64_t tokens) {
    // In place, each line is already in the cache when it is written.
    job.bypass_cache =
        job.out.data != job.x.data && should_bypass_cache(tokens * bytes_per_token, context);
    for_each_rectangle(tokens, job.width, kStrip, tokens * bytes_per_token,
                       call.comb ? kernel.workspace_floats(job.streams, 0) : 0, context,
                       [&](Range rows, Range columns, float* workspace) {
                         kernel.post(job, rows, columns, workspace);
                       });
  });
}

void pre(const core::PostCall* first, const core::PreCall& call, const Context& context) {
  if (call.x.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 2, context.executor);
  PostJob post_job;
  PreJob job;
  if (first != nullptr) {
    stage_post(staging, *first, post_job);
    job.first = &post_job;
  } else {
    staging.read(job.mix.x, call.x);
  }
  stage_mix_result(staging, call.x, call.u, call.norm, job.mix);
  staging.write(job.mix.pre, call.pre);
  staging.write(job.post, call.post);
  staging.write(job.comb, call.comb);
  staging.write(job.saved, call.saved);
  const View fn = weights_for(call.fn, staging.tokens(), staging.workspace(), context.executor);
  job.fn = {fn.data, fn.dtype, fn.strides[0], job.mix.width};
  job.logits = fn.shape[0];
  job.scale = staging.shared_vector(call.scale);
  job.base = staging.shared_vector(call.base);
  job.variant = call.variant;
  staging.for_each_slab([&](int64_t tokens) {
    if (first != nullptr) job.mix.x = post_job.out;
    launch_pre(job, tokens, context);
  });
}

void sinkhorn(const core::SinkhornCall& call, const Context& context) {
  Staging staging(call.comb, call.comb.rank() - 2, context.executor);
  SinkhornJob job;
  job.streams = call.comb.shape[-1];
  job.variant = call.variant;
  staging.read_as_fp32(job.logits, call.logits);
  staging.write(job.comb, call.comb);
  const Kernels& kernel = kernels();
  staging.for_each_slab([&](int64_t tokens) {
    for_each_sinkhorn_share(
        job, tokens, kernel.workspace_floats(job.streams, job.streams * job.streams), context,
        [&](Range share, float* workspace) { kernel.sinkhorn(job, share, workspace); });
  });
}

}  // namespace plait::cpu
