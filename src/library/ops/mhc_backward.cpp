// The dynamic mHC operators' backward passes: check the arguments, then launch.
#include "ops/guard.h"
#include "ops/mhc_arguments.h"

using namespace plait;
using namespace plait::ops;
using core::View;

namespace {

// An incoming gradient that may be left out, meaning zero.
View optional_incoming(const char* name, const plait_tensor* tensor, const core::Shape& shape,
                       plait_dtype dtype, const Streams& x) {
  return tensor == nullptr ? View{} : incoming_of(name, tensor, shape, dtype, x.view);
}

core::BlendGradCall blend_of(const core::PostCall& inputs, const plait_tensor* grad_y,
                             const plait_tensor* grad_x, const plait_tensor* grad_post,
                             const plait_tensor* grad_comb) {
  return {.grad_out = {},
          .y = inputs.y,
          .x = inputs.x,
          .post = inputs.post,
          .comb = inputs.comb,
          .grad_y = gradient_of("grad_y", grad_y, inputs.y),
          .grad_x = gradient_of("grad_x", grad_x, inputs.x),
          .grad_post = gradient_of("grad_post", grad_post, inputs.post),
          .grad_comb = gradient_of("grad_comb", grad_comb, inputs.comb)};
}

void run_blend(const core::BlendGradCall& call, const plait_context* context) {
  backend_for({&call.grad_y, &call.grad_x, &call.grad_post, &call.grad_comb},
              {&call.grad_out, &call.y, &call.x, &call.post, &call.comb})
      .blend_backward(call, context_of(context));
}

core::PreGradCall pre_of(const Streams& x, const plait_mhc_params* params, Site site,
                         const plait_tensor* grad_u, const plait_tensor* grad_x,
                         const plait_mhc_param_grads* grads) {
  core::PreGradCall call;
  call.forward = pre_inputs(x, params, site);
  const core::PreCall& inputs = call.forward;
  core::require(!inputs.fn || inputs.saved, "params.saved is missing; the forward call fills it");
  call.grad_u = optional_incoming("grad_u", grad_u, x.row(), x.view.dtype, x);
  call.grad_x = gradient_of("grad_x", grad_x, x.view);
  if (grads == nullptr) return call;
  require_struct("param_grads", grads);
  call.grad_fn = gradient_of("param_grads.fn", grads->fn, inputs.fn);
  call.grad_scale = gradient_of("param_grads.scale", grads->scale, inputs.scale);
  call.grad_base = gradient_of("param_grads.base", grads->base, inputs.base);
  call.grad_norm_weight =
      gradient_of("param_grads.norm_weight", grads->norm_weight, inputs.norm.weight);
  return call;
}

void set_weight_gradients(core::PreGradCall& call, const Streams& x, const char* post_name,
                          const plait_tensor* post, const char* comb_name,
                          const plait_tensor* comb) {
  call.grad_post = optional_incoming(post_name, post, x.gates(), PLAIT_FP32, x);
  if (has_comb(comb_name, comb, call.forward.variant)) {
    call.grad_comb = optional_incoming(comb_name, comb, x.matrix(), PLAIT_FP32, x);
  }
}

// `first` is empty unless a post was fused in front.
void run_pre(const core::BlendGradCall& first, const core::PreGradCall& call,
             const plait_context* context) {
  const core::PreCall& inputs = call.forward;
  backend_for({&first.grad_y, &first.grad_x, &first.grad_post, &first.grad_comb, &call.grad_x,
               &call.grad_fn, &call.grad_scale, &call.grad_base, &call.grad_norm_weight},
              {&first.grad_out, &first.y, &first.x, &first.post, &first.comb, &call.grad_u,
               &call.grad_pre, &call.grad_post, &call.grad_comb, &inputs.x, &inputs.fn,
               &inputs.scale, &inputs.base, &inputs.norm.weight, &inputs.saved})
      .pre_backward(first.x ? &first : nullptr, call, context_of(context));
}

}  // namespace

plait_status plait_mhc_weights_backward(const plait_tensor* grad_pre, const plait_tensor* grad_post,
                                        const plait_tensor* grad_comb, const plait_tensor* x,
                                        const plait_mhc_params* params, const plait_tensor* grad_x,
                                        const plait_mhc_param_grads* param_grads,
                                        const plait_context* context) {
  return guard("mhc_weights_backward", [&] {
    const Streams streams("x", x);
    core::PreGradCall call =
        pre_of(streams, params, Site::kWeightsOnly, nullptr, grad_x, param_grads);
    call.grad_pre = optional_incoming("grad_pre", grad_pre, streams.gates(), PLAIT_FP32, streams);
    set_weight_gradients(call, streams, "grad_post", grad_post, "grad_comb", grad_comb);
    run_pre({}, call, context);
  });
}

plait_status plait_mhc_mix_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                    const plait_tensor* pre, const plait_tensor* grad_x,
                                    const plait_tensor* grad_pre, const plait_context* context) {
  return guard("mhc_mix_backward", [&] {
    const Streams streams("x", x);
    const View weights = streams.input("pre", pre, streams.gates());
    const View incoming =
        incoming_of("grad_u", grad_u, streams.row(), streams.view.dtype, streams.view);
    core::BlendGradCall call;
    call.grad_out = incoming.with_unit_axis(incoming.rank() - 1);
    call.x = streams.view;
    call.comb = weights.with_unit_axis(weights.rank());
    call.grad_x = gradient_of("grad_x", grad_x, streams.view);
    call.grad_comb = gradient_of("grad_pre", grad_pre, weights).with_unit_axis(weights.rank());
    run_blend(call, context);
  });
}

plait_status plait_mhc_pre_backward(const plait_tensor* grad_u, const plait_tensor* grad_post,
                                    const plait_tensor* grad_comb, const plait_tensor* x,
                                    const plait_mhc_params* params, const plait_tensor* grad_x,
                                    const plait_mhc_param_grads* param_grads,
                                    const plait_context* context) {
  return guard("mhc_pre_backward", [&] {
    const Streams streams("x", x);
    core::PreGradCall call = pre_of(streams, params, Site::kSublayer, grad_u, grad_x, param_grads);
    set_weight_gradients(call, streams, "grad_post", grad_post, "grad_comb", grad_comb);
    run_pre({}, call, context);
  });
}

plait_status plait_mhc_post_backward(const plait_tensor* grad_out, const plait_tensor* y,
                                     const plait_tensor* x, const plait_tensor* post,
                                     const plait_tensor* comb, const plait_tensor* grad_y,
                                     const plait_tensor* grad_x, const plait_tensor* grad_post,
                                     const plait_tensor* grad_comb, const plait_context* context) {
  return guard("mhc_post_backward", [&] {
    const Streams streams("x", x);
    const View& like = streams.view;
    core::BlendGradCall call =
        blend_of(post_inputs(streams, y, post, comb), grad_y, grad_x, grad_post, grad_comb);
    call.grad_out = incoming_of("grad_out", grad_out, like.shape, like.dtype, like);
    run_blend(call, context);
  });
}

plait_status plait_mhc_post_pre_backward(
    const plait_tensor* grad_out, const plait_tensor* grad_u, const plait_tensor* grad_next_post,
    const plait_tensor* grad_next_comb, const plait_tensor* y, const plait_tensor* x,
    const plait_tensor* post, const plait_tensor* comb, const plait_mhc_params* params,
    const plait_tensor* out, const plait_tensor* grad_y, const plait_tensor* grad_x,
    const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_mhc_param_grads* param_grads, const plait_context* context) {
  return guard("mhc_post_pre_backward", [&] {
    const Streams streams("x", x);
    const View& like = streams.view;
    core::BlendGradCall first =
        blend_of(post_inputs(streams, y, post, comb), grad_y, grad_x, grad_post, grad_comb);
    first.grad_out = optional_incoming("grad_out", grad_out, like.shape, like.dtype, streams);
    core::PreGradCall call = pre_of(streams, params, Site::kSublayer, grad_u, nullptr, param_grads);
    call.forward.x = incoming_of("out", out, like.shape, like.dtype, like);
    core::require(call.forward.x.data != like.data || like.count() == 0,
                  "out is x, so the forward call overwrote what the gradients need");
    set_weight_gradients(call, streams, "grad_next_post", grad_next_post, "grad_next_comb",
                         grad_next_comb);
    run_pre(first, call, context);
  });
}

plait_status plait_mhc_head_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                     const plait_mhc_params* params, const plait_tensor* grad_x,
                                     const plait_mhc_param_grads* param_grads,
                                     const plait_context* context) {
  return guard("mhc_head_backward", [&] {
    core::require(grad_u != nullptr, "grad_u is missing");
    run_pre({}, pre_of(Streams("x", x), params, Site::kHead, grad_u, grad_x, param_grads), context);
  });
}

plait_status plait_sinkhorn_backward(const plait_tensor* grad_comb, const plait_tensor* logits,
                                     const plait_variant* variant, const plait_tensor* grad_logits,
                                     const plait_context* context) {
  return guard("sinkhorn_backward", [&] {
    const core::SinkhornCall inputs = sinkhorn_inputs(logits, variant);
    const View& like = inputs.logits;
    const core::SinkhornGradCall call = {
        incoming_of("grad_comb", grad_comb, like.shape, PLAIT_FP32, like), like,
        gradient_of("grad_logits", grad_logits, like), inputs.variant};
    const core::Backend& backend =
        backend_for({&call.grad_logits}, {&call.grad_comb, &call.logits});
    if (call.grad_logits) backend.sinkhorn_backward(call, context_of(context));
  });
}
