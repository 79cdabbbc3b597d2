// The dynamic mHC operators' backward passes: check the arguments, then launch.
#include "ops/mhc_operands.h"

using namespace plait;
using namespace plait::ops;

namespace {

core::BlendGradCall post_gradients(Operands& operands, const core::PostCall& inputs,
                                   const plait_tensor* grad_y, const plait_tensor* grad_x,
                                   const plait_tensor* grad_post, const plait_tensor* grad_comb) {
  return {.grad_out = {},
          .y = inputs.y,
          .x = inputs.x,
          .post = inputs.post,
          .comb = inputs.comb,
          .grad_y = operands.gradient("grad_y", grad_y, inputs.y),
          .grad_x = operands.gradient("grad_x", grad_x, inputs.x),
          .grad_post = operands.gradient("grad_post", grad_post, inputs.post),
          .grad_comb = operands.gradient("grad_comb", grad_comb, inputs.comb)};
}

core::PreGradCall pre_gradients(Operands& operands, const Streams& x,
                                const plait_mhc_params* params, Site site,
                                const plait_tensor* grad_u, const plait_tensor* grad_x,
                                const plait_mhc_param_grads* grads) {
  core::PreGradCall call;
  call.forward = pre_inputs(operands, x, params, site, Pass::kBackward);
  const core::PreCall& inputs = call.forward;
  call.grad_u = operands.optional("grad_u", grad_u, x.row(x.view.dtype));
  call.grad_x = operands.gradient("grad_x", grad_x, x.view);
  if (grads == nullptr) return call;
  require_struct("param_grads", grads);
  call.grad_fn = operands.gradient("param_grads.fn", grads->fn, inputs.fn);
  call.grad_scale = operands.gradient("param_grads.scale", grads->scale, inputs.scale);
  call.grad_base = operands.gradient("param_grads.base", grads->base, inputs.base);
  call.grad_norm_weight =
      operands.gradient("param_grads.norm_weight", grads->norm_weight, inputs.norm.weight);
  return call;
}

void add_weight_gradients(Operands& operands, core::PreGradCall& call, const Streams& x,
                          const char* post_name, const plait_tensor* post, const char* comb_name,
                          const plait_tensor* comb) {
  call.grad_post = operands.optional(post_name, post, x.gates(PLAIT_FP32));
  if (has_comb(comb_name, comb, call.forward.variant))
    call.grad_comb = operands.optional(comb_name, comb, x.matrix(PLAIT_FP32));
}

// The streams between a post and the pre that is fused with it, and their gradient from elsewhere.
void join_at_streams(Operands& operands, const Streams& x, const plait_tensor* grad_out,
                     const plait_tensor* out, core::BlendGradCall& first, core::PreGradCall& call) {
  first.grad_out = operands.optional("grad_out", grad_out, x.whole(x.view.dtype));
  call.forward.x = operands.input("out", out, x.whole(x.view.dtype));
  require(call.forward.x.data != first.x.data || first.x.count() == 0,
          "out is x, so the forward call overwrote what the gradients need");
}

}  // namespace

plait_status plait_mhc_weights_backward(const plait_tensor* grad_pre, const plait_tensor* grad_post,
                                        const plait_tensor* grad_comb, const plait_tensor* x,
                                        const plait_mhc_params* params, const plait_tensor* grad_x,
                                        const plait_mhc_param_grads* param_grads,
                                        const plait_context* context) {
  return run_operator("mhc_weights_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PreGradCall call =
        pre_gradients(operands, streams, params, Site::kWeightsOnly, nullptr, grad_x, param_grads);
    call.grad_pre = operands.optional("grad_pre", grad_pre, streams.gates(PLAIT_FP32));
    add_weight_gradients(operands, call, streams, "grad_post", grad_post, "grad_comb", grad_comb);
    operands.launch(&Backend::pre_backward, nullptr, call);
  });
}

plait_status plait_mhc_mix_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                    const plait_tensor* pre, const plait_tensor* grad_x,
                                    const plait_tensor* grad_pre, const plait_context* context) {
  return run_operator("mhc_mix_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    const View weights = operands.input("pre", pre, streams.gates());
    const View incoming = operands.input("grad_u", grad_u, streams.row(streams.view.dtype));
    core::BlendGradCall call;
    call.grad_out = incoming.with_unit_axis(incoming.rank() - 1);
    call.x = streams.view;
    call.comb = weights.with_unit_axis(weights.rank());
    call.grad_x = operands.gradient("grad_x", grad_x, streams.view);
    call.grad_comb =
        operands.gradient("grad_pre", grad_pre, weights).with_unit_axis(weights.rank());
    operands.launch(&Backend::blend_backward, call);
  });
}

plait_status plait_mhc_pre_backward(const plait_tensor* grad_u, const plait_tensor* grad_post,
                                    const plait_tensor* grad_comb, const plait_tensor* x,
                                    const plait_mhc_params* params, const plait_tensor* grad_x,
                                    const plait_mhc_param_grads* param_grads,
                                    const plait_context* context) {
  return run_operator("mhc_pre_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PreGradCall call =
        pre_gradients(operands, streams, params, Site::kSublayer, grad_u, grad_x, param_grads);
    add_weight_gradients(operands, call, streams, "grad_post", grad_post, "grad_comb", grad_comb);
    operands.launch(&Backend::pre_backward, nullptr, call);
  });
}

plait_status plait_mhc_post_backward(const plait_tensor* grad_out, const plait_tensor* y,
                                     const plait_tensor* x, const plait_tensor* post,
                                     const plait_tensor* comb, const plait_tensor* grad_y,
                                     const plait_tensor* grad_x, const plait_tensor* grad_post,
                                     const plait_tensor* grad_comb, const plait_context* context) {
  return run_operator("mhc_post_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::BlendGradCall call =
        post_gradients(operands, post_inputs(operands, streams, y, post, comb), grad_y, grad_x,
                       grad_post, grad_comb);
    call.grad_out = operands.input("grad_out", grad_out, streams.whole(call.x.dtype));
    operands.launch(&Backend::blend_backward, call);
  });
}

plait_status plait_mhc_post_pre_backward(
    const plait_tensor* grad_out, const plait_tensor* grad_u, const plait_tensor* grad_next_post,
    const plait_tensor* grad_next_comb, const plait_tensor* y, const plait_tensor* x,
    const plait_tensor* post, const plait_tensor* comb, const plait_mhc_params* params,
    const plait_tensor* out, const plait_tensor* grad_y, const plait_tensor* grad_x,
    const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_mhc_param_grads* param_grads, const plait_context* context) {
  return run_operator("mhc_post_pre_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::BlendGradCall first =
        post_gradients(operands, post_inputs(operands, streams, y, post, comb), grad_y, grad_x,
                       grad_post, grad_comb);
    core::PreGradCall call =
        pre_gradients(operands, streams, params, Site::kSublayer, grad_u, nullptr, param_grads);
    join_at_streams(operands, streams, grad_out, out, first, call);
    add_weight_gradients(operands, call, streams, "grad_next_post", grad_next_post,
                         "grad_next_comb", grad_next_comb);
    operands.launch(&Backend::pre_backward, &first, call);
  });
}

plait_status plait_mhc_delayed_post_pre_backward(
    const plait_tensor* grad_out, const plait_tensor* grad_u, const plait_tensor* grad_next_pre,
    const plait_tensor* grad_next_post, const plait_tensor* grad_next_comb, const plait_tensor* y,
    const plait_tensor* x, const plait_tensor* pre, const plait_tensor* post,
    const plait_tensor* comb, const plait_mhc_params* params, const plait_tensor* out,
    const plait_tensor* grad_y, const plait_tensor* grad_x, const plait_tensor* grad_pre,
    const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_mhc_param_grads* param_grads, const plait_context* context) {
  return run_operator("mhc_delayed_post_pre_backward", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::BlendGradCall first =
        post_gradients(operands, post_inputs(operands, streams, y, post, comb), grad_y, grad_x,
                       grad_post, grad_comb);
    core::PreGradCall call =
        pre_gradients(operands, streams, params, Site::kSublayer, grad_u, nullptr, param_grads);
    join_at_streams(operands, streams, grad_out, out, first, call);
    call.forward.delayed_pre = operands.input("pre", pre, streams.gates());
    call.grad_delayed_pre = operands.gradient("grad_pre", grad_pre, call.forward.delayed_pre);
    call.grad_pre = operands.optional("grad_next_pre", grad_next_pre, streams.gates(PLAIT_FP32));
    add_weight_gradients(operands, call, streams, "grad_next_post", grad_next_post,
                         "grad_next_comb", grad_next_comb);
    operands.launch(&Backend::delayed_pre_backward, &first, call);
  });
}

plait_status plait_mhc_head_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                     const plait_mhc_params* params, const plait_tensor* grad_x,
                                     const plait_mhc_param_grads* param_grads,
                                     const plait_context* context) {
  return run_operator("mhc_head_backward", context, [&](Operands& operands) {
    require(grad_u != nullptr, "grad_u is missing");
    const Streams streams(operands, x);
    operands.launch(
        &Backend::pre_backward, nullptr,
        pre_gradients(operands, streams, params, Site::kHead, grad_u, grad_x, param_grads));
  });
}

plait_status plait_sinkhorn_backward(const plait_tensor* grad_comb, const plait_tensor* logits,
                                     const plait_variant* variant, const plait_tensor* grad_logits,
                                     const plait_context* context) {
  return run_operator("sinkhorn_backward", context, [&](Operands& operands) {
    const core::SinkhornCall inputs = sinkhorn_inputs(operands, logits, variant);
    const View& like = inputs.logits;
    const core::SinkhornGradCall call = {
        operands.input("grad_comb", grad_comb, {like.shape, like, PLAIT_FP32}), like,
        operands.gradient("grad_logits", grad_logits, like), inputs.variant};
    if (call.grad_logits) operands.launch(&Backend::sinkhorn_backward, call);
  });
}
