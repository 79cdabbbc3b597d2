// Launches the steps of Qwen4's gated residual.
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

core::View one_stream(core::View view, int64_t stream) {
  if (!view) return view;
  const int axis = view.rank() - 2;
  if (view.count() > 0) view.data += stream * view.strides[axis] * core::size_of(view.dtype);
  view.shape = view.shape.first(axis) + view.shape.from(axis + 1);
  view.strides = view.strides.first(axis) + view.strides.from(axis + 1);
  return view;
}

// Calls body(stream, norm) with the ordinary norm that each stream has.
void for_each_streams_norm(const core::NormCall& call, const core::Context& context,
                           const auto& body) {
  core::Workspace workspace;
  const int64_t width = call.x.shape[-1];
  float* const gains = workspace.floats(width);
  const core::View weight = core::dense_view(gains, PLAIT_FP32, {width});
  for (int64_t stream = 0; stream < call.x.shape[-2]; ++stream) {
    copy_array(one_stream(call.norm.weight, stream), weight, context.executor);
    for (int64_t column = 0; column < width; ++column) gains[column] += 1;
    body(stream,
         core::NormCall{
             one_stream(call.x, stream), {weight, call.norm.eps}, one_stream(call.out, stream)});
  }
}

void launch_gated_mix(const core::GatedMixGradCall& call, bool is_backward,
                      const core::Context& context) {
  if (call.x.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 2, context.executor);
  GatedMixJob job;
  job.streams = call.x.shape[-2];
  staging.read(job.x, call.x);
  staging.read(job.logits, call.logits);
  is_backward ? staging.read(job.u, call.grad_u) : staging.write(job.u, call.grad_u);
  staging.write(job.grad_x, call.grad_x);
  staging.write(job.grad_logits, call.grad_logits);
  const auto kernel = is_backward ? kernels().gated_mix_backward : kernels().gated_mix;
  const int64_t width = call.x.shape[-1];
  staging.for_each_slab([&](int64_t tokens) {
    for_each_rectangle(tokens, width, kStrip, tokens * job.streams * width * 16, 0, context,
                       [&](Range some, Range columns, float*) { kernel(job, some, columns); });
  });
}

}  // namespace

void stream_norm(const core::NormCall& call, const core::Context& context) {
  for_each_streams_norm(call, context,
                        [&](int64_t, const core::NormCall& own) { rms_norm(own, context); });
}

void stream_norm_backward(const core::NormGradCall& call, const core::Context& context) {
  for_each_streams_norm(call.forward, context, [&](int64_t stream, const core::NormCall& own) {
    rms_norm_backward({own, one_stream(call.grad_out, stream), one_stream(call.grad_x, stream),
                       one_stream(call.grad_weight, stream)},
                      context);
  });
}

void gated_mix(const core::GatedMixCall& call, const core::Context& context) {
  launch_gated_mix({call.u, call.x, call.logits, {}, {}}, false, context);
}

void gated_mix_backward(const core::GatedMixGradCall& call, const core::Context& context) {
  launch_gated_mix(call, true, context);
}

}  // namespace plait::cpu
