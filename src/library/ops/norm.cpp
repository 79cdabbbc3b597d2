// The RMS norm and its backward pass: check the arguments, then launch.
#include "ops/operands.h"
#include "ops/variant.h"

using namespace plait;
using namespace plait::ops;

namespace {

core::NormCall norm_inputs(Operands& operands, const plait_tensor* x, const plait_tensor* weight,
                           double eps) {
  const View rows = operands.input("x", x);
  require(rows.rank() >= 1, "x has shape []; expected [..., D]");
  return {rows,
          {operands.optional("weight", weight, {{rows.shape[-1]}, rows}), epsilon_of("eps", eps)},
          {}};
}

}  // namespace

plait_status plait_rms_norm(const plait_tensor* x, const plait_tensor* weight, double eps,
                            const plait_tensor* out, const plait_context* context) {
  return run_operator("rms_norm", context, [&](Operands& operands) {
    core::NormCall call = norm_inputs(operands, x, weight, eps);
    call.out = operands.output("out", out, {call.x.shape, call.x, call.x.dtype}, call.x);
    operands.launch(&Backend::rms_norm, call);
  });
}

plait_status plait_rms_norm_backward(const plait_tensor* grad_out, const plait_tensor* x,
                                     const plait_tensor* weight, double eps,
                                     const plait_tensor* grad_x, const plait_tensor* grad_weight,
                                     const plait_context* context) {
  return run_operator("rms_norm_backward", context, [&](Operands& operands) {
    const core::NormCall inputs = norm_inputs(operands, x, weight, eps);
    const View& like = inputs.x;
    operands.launch(
        &Backend::rms_norm_backward,
        core::NormGradCall{inputs,
                           operands.input("grad_out", grad_out, {like.shape, like, like.dtype}),
                           operands.gradient("grad_x", grad_x, like),
                           operands.gradient("grad_weight", grad_weight, inputs.norm.weight)});
  });
}
