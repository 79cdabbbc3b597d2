// Launches the RMS norm's kernels.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

void stage_norm(Staging& staging, const core::NormCall& call, const core::View& out, NormJob& job) {
  job.width = call.x.shape[-1];
  job.weight = staging.shared_vector(call.norm.weight);
  job.eps = call.norm.eps;
  staging.read(job.x, call.x);
  staging.write(job.out, out);
}

}  // namespace

void rms_norm(const core::NormCall& call, const core::Context& context) {
  if (call.x.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 1, context.executor);
  NormJob job;
  stage_norm(staging, call, call.out, job);
  staging.for_each_slab([&](int64_t tokens) {
    for_each_share(tokens, 1, tokens * job.width * 4, 0, context,
                   [&](Range share, float*) { kernels().rms_norm(job, share); });
  });
}

// As for a pre's parameters, threads share out the tokens, and then the columns of their terms.
void rms_norm_backward(const core::NormGradCall& call, const core::Context& context) {
  const core::View& x = call.forward.x;
  if (x.shape[-1] == 0) return;
  Staging staging(x, x.rank() - 1, context.executor);
  NormJob job;
  stage_norm(staging, call.forward, call.grad_x, job);
  staging.read(job.grad_out, call.grad_out);
  const int64_t slab = kTokenChunk * core::divide_up(context.executor.threads(), 4);
  float* const total = staging.workspace().floats(job.width);
  std::fill_n(total, job.width, 0.0F);
  if (call.grad_weight) {
    const int64_t stride = core::round_up(job.width, 32) + 16;
    job.terms = {staging.workspace().bytes(core::min(slab, staging.tokens()) * stride * 4),
                 PLAIT_FP32, stride};
  }
  staging.for_each_slab(
      [&](int64_t tokens) {
        const int64_t bytes = tokens * job.width * 8;
        for_each_share(tokens, 1, bytes, job.width, context, [&](Range share, float* workspace) {
          kernels().rms_norm_backward(job, share, workspace);
        });
        if (!call.grad_weight) return;
        for_each_share(job.width, 64, bytes, 0, context, [&](Range columns, float*) {
          kernels().add_terms(job.terms, tokens, columns, total);
        });
      },
      slab);
  if (call.grad_weight)
    copy_array(core::dense_view(total, PLAIT_FP32, {job.width}), call.grad_weight,
               context.executor);
}

}  // namespace plait::cpu
