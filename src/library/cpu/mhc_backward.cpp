// Launches the backward kernels.
#include <algorithm>
#include <vector>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/param_grads.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::Context;
using core::View;

void stage_blend(Staging& staging, const core::BlendGradCall& call, const View& out,
                 BlendGradJob& job) {
  job.sources = call.x ? call.x.shape[-2] : 0;
  job.targets = out.shape[-2];
  job.width = out.shape[-1];
  staging.read(job.grad_out, call.grad_out);
  staging.read(job.y, call.y);
  staging.read(job.x, call.x);
  staging.read_as_fp32(job.post, call.post);
  staging.read_as_fp32(job.comb, call.comb);
  staging.write(job.grad_y, call.grad_y);
  staging.write(job.grad_x, call.grad_x);
  if (call.is_static) return;
  job.bypass_cache =
      job.targets == 4 && call.grad_comb && bytes_of(call.grad_x) >= kStreamsPastCache;
  staging.write_from_fp32(job.grad_post, call.grad_post);
  staging.write_from_fp32(job.grad_comb, call.grad_comb);
}

// Static weights' gradients: threads work out the sums of fixed pieces of the rows, a bounded
// number at a time, and one thread adds those to `totals` in order.
void add_static_slab(const BlendGradJob& job, int64_t tokens, int64_t bytes_per_column,
                     std::vector<double>& totals, const Context& context) {
  constexpr int64_t kPiece = 16 * kStrip;
  const int64_t pieces = core::divide_up(job.width, kPiece);
  const int64_t entries = std::ssize(totals);
  const int64_t round = std::max<int64_t>(context.executor.threads(), (1 << 16) / (entries + 1));
  const Kernels& kernel = kernels();
  core::Workspace shared;
  float* const sums = shared.floats(round * entries);
  for (int64_t first = 0; first < tokens * pieces; first += round) {
    const int64_t units = core::min(round, tokens * pieces - first);
    const auto run = [&](Range share, float* workspace) {
      BlendGradJob unit_job = job;
      for (int64_t unit = share.begin; unit < share.end; ++unit) {
        if (entries > 0) {
          (job.sources > 0 ? unit_job.grad_comb : unit_job.grad_post) = {
              reinterpret_cast<std::byte*>(sums + unit * entries), PLAIT_FP32, 0, job.targets};
        }
        const int64_t token = (first + unit) / pieces;
        kernel.blend_backward(unit_job, {token, token + 1},
                              core::up_to((first + unit) % pieces * kPiece, kPiece, job.width),
                              workspace);
      }
    };
    for_each_share(units, 1, units * core::min(kPiece, job.width) * bytes_per_column,
                   kernel.blend_backward_floats(job), context, run);
    for (int64_t unit = 0; unit < units; ++unit) {
      for (int64_t k = 0; k < entries; ++k) totals[k] += sums[unit * entries + k];
    }
  }
}

// fn in panels, with one run of them for each stream.
Rows pack_fn(const View& fn, const MixJob& mix, core::Workspace& workspace,
             const core::Executor& executor) {
  const Kernels& kernel = kernels();
  const int64_t logits = fn ? fn.shape[0] : 0;
  const int64_t per_stream = kernel.panel_floats(logits, mix.width);
  const Rows panels = {workspace.bytes(mix.streams * per_stream * 4), PLAIT_FP32, 0, per_stream};
  if (!fn) return panels;
  const View usable = weights_for(fn, 1, workspace, executor);
  const Rows rows = {usable.data, usable.dtype, usable.strides[0], mix.width};
  const int64_t workers = workers_for(2 * bytes_of(fn), executor);
  const int64_t piece =
      std::clamp<int64_t>(mix.streams * mix.width / workers / 32 * 32, 32, kStrip);
  const int64_t strips = core::divide_up(mix.width, piece);
  executor.for_each(mix.streams * strips, workers, [&](int64_t task, int64_t /*worker*/) {
    const Range strip = core::up_to(task % strips * piece, piece, mix.width);
    kernel.pack_panels(rows, {0, logits}, task / strips, strip,
                       panels.at(0, task / strips) + kernel.panel_floats(logits, strip.begin));
  });
  return panels;
}

void stage_pre(Staging& staging, const core::PreGradCall& call, const core::Executor& executor,
               PreGradJob& job) {
  const core::PreCall& inputs = call.forward;
  PreJob& forward = job.forward;
  forward.mix.streams = inputs.x.shape[-2];
  forward.mix.width = inputs.x.shape[-1];
  forward.mix.norm_weight = staging.shared_vector(inputs.norm.weight);
  forward.mix.norm_eps = inputs.norm.eps;
  if (job.first != nullptr || call.grad_x) {  // only the streams' gradient reads fn
    forward.fn = pack_fn(inputs.fn, forward.mix, staging.workspace(), executor);
  }
  forward.logits = inputs.fn ? inputs.fn.shape[0] : 0;
  forward.scale = staging.shared_vector(inputs.scale);
  forward.base = staging.shared_vector(inputs.base);
  forward.variant = inputs.variant;
  staging.read(forward.mix.x, inputs.x);
  staging.read(forward.saved, inputs.saved);
  staging.read(job.grad_u, call.grad_u);
  staging.read(job.grad_pre, call.grad_pre);
  staging.read(job.grad_post, call.grad_post);
  staging.read(job.grad_comb, call.grad_comb);
  staging.write(job.grad_x, call.grad_x);
  staging.read_as_fp32(forward.delayed_pre, inputs.delayed_pre);
  staging.write_from_fp32(job.grad_delayed_pre, call.grad_delayed_pre);
}

}  // namespace

void blend_backward(const core::BlendGradCall& call, const Context& context) {
  Staging staging(call.grad_out, call.grad_out.rank() - 2, context.executor);
  BlendGradJob job;
  stage_blend(staging, call, call.grad_out, job);
  const int64_t bytes_per_column = 4 * (job.targets + job.sources);
  if (call.is_static) {
    const View& grad_weights = call.grad_post ? call.grad_post : call.grad_comb;
    std::vector<double> totals(grad_weights ? grad_weights.count() : 0);
    if (job.width > 0) {
      staging.for_each_slab(
          [&](int64_t tokens) { add_static_slab(job, tokens, bytes_per_column, totals, context); });
    }
    store_totals(totals, grad_weights, context.executor);
    return;
  }
  const Kernels& kernel = kernels();
  staging.for_each_slab([&](int64_t tokens) {
    for_each_share(tokens, 1, tokens * job.width * bytes_per_column,
                   kernel.blend_backward_floats(job), context, [&](Range share, float* workspace) {
                     kernel.blend_backward(job, share, {0, job.width}, workspace);
                   });
  });
}

void pre_backward(const core::BlendGradCall* first, const core::PreGradCall& call,
                  const Context& context) {
  const View& x = call.forward.x;
  const core::Executor& executor = context.executor;
  Staging staging(x, x.rank() - 2, executor);
  BlendGradJob blend_job;
  PreGradJob job;
  if (first != nullptr) {
    stage_blend(staging, *first, x, blend_job);
    job.first = &blend_job;
  }
  stage_pre(staging, call, executor, job);

  // Small enough that the streams are still in cache when the parameters' sums read them again.
  const int64_t slab = kTokenChunk * std::max(6, executor.threads());
  ParamGrads param_grads(call, core::min(slab, staging.tokens()), staging.workspace(), job);
  const Kernels& kernel = kernels();
  const int64_t bytes_per_token = (job.forward.logits + 8) * x.shape[-2] * x.shape[-1] * 2;
  const auto run = [&](int64_t tokens) {
    const int64_t wanted = workers_for(tokens * bytes_per_token, executor);
    // Smaller blocks read fn more often, but leave no thread idle.
    const int64_t block = core::min(core::divide_up(tokens, wanted), kernel.backward_tokens);
    const int64_t blocks = core::divide_up(tokens, block);
    const int64_t workers = core::min(wanted, blocks);
    const WorkerWorkspace workspace(workers, kernel.pre_backward_floats(job));
    executor.for_each(blocks, workers, [&](int64_t task, int64_t worker) {
      kernel.pre_backward(job, core::up_to(spread(task, blocks, workers) * block, block, tokens),
                          workspace[worker]);
    });
    param_grads.add(tokens, context);
  };
  staging.for_each_slab(run, slab);
  param_grads.store(executor);
}

void sinkhorn_backward(const core::SinkhornGradCall& call, const Context& context) {
  Staging staging(call.logits, call.logits.rank() - 2, context.executor);
  SinkhornGradJob job;
  job.forward.streams = call.logits.shape[-1];
  job.forward.variant = call.variant;
  staging.read_as_fp32(job.forward.logits, call.logits);
  staging.read(job.grad_comb, call.grad_comb);
  staging.write_from_fp32(job.grad_logits, call.grad_logits);
  const Kernels& kernel = kernels();
  const int64_t floats =
      kernel.sinkhorn_backward_floats(job.forward.streams, call.variant.iterations);
  staging.for_each_slab([&](int64_t tokens) {
    for_each_sinkhorn_share(
        job.forward, tokens, floats, context,
        [&](Range share, float* workspace) { kernel.sinkhorn_backward(job, share, workspace); });
  });
}

}  // namespace plait::cpu
