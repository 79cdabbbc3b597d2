// The steps of Qwen4's gated residual, and their backward passes: check the arguments, then launch.
#include "ops/mhc_operands.h"
#include "ops/variant.h"

using namespace plait;
using namespace plait::ops;

namespace {

core::NormCall stream_norm_inputs(Operands& operands, const plait_tensor* x,
                                  const plait_tensor* weight, double eps) {
  const View streams = Streams(operands, x).view;
  return {streams,
          {operands.input("weight", weight, {streams.shape.from(streams.rank() - 2), streams}),
           epsilon_of("eps", eps)},
          {}};
}

}  // namespace

plait_status plait_stream_norm(const plait_tensor* x, const plait_tensor* weight, double eps,
                               const plait_tensor* out, const plait_context* context) {
  return run_operator("stream_norm", context, [&](Operands& operands) {
    core::NormCall call = stream_norm_inputs(operands, x, weight, eps);
    call.out = operands.output("out", out, {call.x.shape, call.x, call.x.dtype}, call.x);
    operands.launch(&Backend::stream_norm, call);
  });
}

plait_status plait_stream_norm_backward(const plait_tensor* grad_out, const plait_tensor* x,
                                        const plait_tensor* weight, double eps,
                                        const plait_tensor* grad_x, const plait_tensor* grad_weight,
                                        const plait_context* context) {
  return run_operator("stream_norm_backward", context, [&](Operands& operands) {
    const core::NormCall inputs = stream_norm_inputs(operands, x, weight, eps);
    const View& like = inputs.x;
    operands.launch(
        &Backend::stream_norm_backward,
        core::NormGradCall{inputs,
                           operands.input("grad_out", grad_out, {like.shape, like, like.dtype}),
                           operands.gradient("grad_x", grad_x, like),
                           operands.gradient("grad_weight", grad_weight, inputs.norm.weight)});
  });
}

plait_status plait_gated_mix(const plait_tensor* x, const plait_tensor* logits,
                             const plait_tensor* u, const plait_context* context) {
  return run_operator("gated_mix", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    const plait_dtype dtype = streams.view.dtype;
    operands.launch(
        &Backend::gated_mix,
        core::GatedMixCall{streams.view, operands.input("logits", logits, streams.whole(dtype)),
                           operands.output("u", u, streams.row(dtype))});
  });
}

plait_status plait_gated_mix_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                      const plait_tensor* logits, const plait_tensor* grad_x,
                                      const plait_tensor* grad_logits,
                                      const plait_context* context) {
  return run_operator("gated_mix_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    const plait_dtype dtype = streams.view.dtype;
    const View gates = operands.input("logits", logits, streams.whole(dtype));
    operands.launch(
        &Backend::gated_mix_backward,
        core::GatedMixGradCall{operands.input("grad_u", grad_u, streams.row(dtype)), streams.view,
                               gates, operands.gradient("grad_x", grad_x, streams.view),
                               operands.gradient("grad_logits", grad_logits, gates)});
  });
}
