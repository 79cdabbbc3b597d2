// The dynamic mHC operators: check the arguments, then launch.
#include "ops/mhc_operands.h"

using namespace plait;
using namespace plait::ops;
using tuning::Op;

namespace {

void add_weight_outputs(Operands& operands, core::PreCall& call, const Streams& x,
                        const char* post_name, const plait_tensor* post, const char* comb_name,
                        const plait_tensor* comb) {
  call.post = operands.output(post_name, post, x.gates(PLAIT_FP32));
  if (has_comb(comb_name, comb, call.variant))
    call.comb = operands.output(comb_name, comb, x.matrix(PLAIT_FP32));
}

}  // namespace

plait_status plait_mhc_weights(const plait_tensor* x, const plait_mhc_params* params,
                               const plait_tensor* pre, const plait_tensor* post,
                               const plait_tensor* comb, const plait_context* context) {
  return run_operator("mhc_weights", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PreCall call = pre_inputs(operands, streams, params, Site::kWeightsOnly, Pass::kForward);
    call.pre = operands.output("pre", pre, streams.gates(PLAIT_FP32));
    add_weight_outputs(operands, call, streams, "post", post, "comb", comb);
    operands.use_tuning(Op::kMhcWeights, call.x);
    operands.launch(&Backend::pre, nullptr, call);
  });
}

plait_status plait_mhc_mix(const plait_tensor* x, const plait_tensor* pre, const plait_tensor* u,
                           const plait_context* context) {
  return run_operator("mhc_mix", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    const core::MixCall call = {streams.view,
                                operands.input("pre", pre, streams.gates()),
                                operands.output("u", u, streams.row(streams.view.dtype)),
                                {}};
    operands.use_tuning(Op::kMhcMix, call.x);
    operands.launch(&Backend::mix, call);
  });
}

plait_status plait_mhc_pre(const plait_tensor* x, const plait_mhc_params* params,
                           const plait_tensor* u, const plait_tensor* post,
                           const plait_tensor* comb, const plait_context* context) {
  return run_operator("mhc_pre", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PreCall call = pre_inputs(operands, streams, params, Site::kSublayer, Pass::kForward);
    call.u = operands.output("u", u, streams.row(call.x.dtype));
    add_weight_outputs(operands, call, streams, "post", post, "comb", comb);
    operands.use_tuning(Op::kMhcPre, call.x);
    operands.launch(&Backend::pre, nullptr, call);
  });
}

plait_status plait_mhc_post(const plait_tensor* y, const plait_tensor* x, const plait_tensor* post,
                            const plait_tensor* comb, const plait_tensor* out,
                            const plait_context* context) {
  return run_operator("mhc_post", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PostCall call = post_inputs(operands, streams, y, post, comb);
    call.out = operands.output("out", out, streams.whole(call.x.dtype), call.x);
    operands.use_tuning(Op::kMhcPost, call.x);
    operands.launch(&Backend::post, call);
  });
}

plait_status plait_mhc_post_pre(const plait_tensor* y, const plait_tensor* x,
                                const plait_tensor* post, const plait_tensor* comb,
                                const plait_mhc_params* params, const plait_tensor* out,
                                const plait_tensor* u, const plait_tensor* next_post,
                                const plait_tensor* next_comb, const plait_context* context) {
  return run_operator("mhc_post_pre", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PostCall first = post_inputs(operands, streams, y, post, comb);
    core::PreCall call = pre_inputs(operands, streams, params, Site::kSublayer, Pass::kForward);
    call.x = first.out = operands.output("out", out, streams.whole(first.x.dtype), first.x);
    call.u = operands.output("u", u, streams.row(first.x.dtype));
    add_weight_outputs(operands, call, streams, "next_post", next_post, "next_comb", next_comb);
    operands.use_tuning(Op::kMhcPostPre, first.x);
    operands.launch(&Backend::pre, &first, call);
  });
}

plait_status plait_mhc_delayed_post_pre(const plait_tensor* y, const plait_tensor* x,
                                        const plait_tensor* pre, const plait_tensor* post,
                                        const plait_tensor* comb, const plait_mhc_params* params,
                                        const plait_tensor* out, const plait_tensor* u,
                                        const plait_tensor* next_pre, const plait_tensor* next_post,
                                        const plait_tensor* next_comb,
                                        const plait_context* context) {
  return run_operator("mhc_delayed_post_pre", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PostCall first = post_inputs(operands, streams, y, post, comb);
    core::PreCall call = pre_inputs(operands, streams, params, Site::kSublayer, Pass::kForward);
    call.delayed_pre = operands.input("pre", pre, streams.gates());
    call.x = first.out = operands.output("out", out, streams.whole(first.x.dtype), first.x);
    call.u = operands.output("u", u, streams.row(first.x.dtype));
    call.pre = operands.output("next_pre", next_pre, streams.gates(PLAIT_FP32));
    add_weight_outputs(operands, call, streams, "next_post", next_post, "next_comb", next_comb);
    operands.use_tuning(Op::kMhcPostPre, first.x);
    operands.launch(&Backend::delayed_pre, &first, call);
  });
}

plait_status plait_mhc_head(const plait_tensor* x, const plait_mhc_params* params,
                            const plait_tensor* u, const plait_context* context) {
  return run_operator("mhc_head", context, [&](Operands& operands) {
    const Streams streams(operands, x);
    core::PreCall call = pre_inputs(operands, streams, params, Site::kHead, Pass::kForward);
    call.u = operands.output("u", u, streams.row(call.x.dtype));
    if (!call.fn)
      return operands.launch(&Backend::mix, core::MixCall{call.x, {}, call.u, call.norm});
    operands.use_tuning(Op::kMhcHead, call.x);
    operands.launch(&Backend::pre, nullptr, call);
  });
}

plait_status plait_sinkhorn(const plait_tensor* logits, const plait_variant* variant,
                            const plait_tensor* comb, const plait_context* context) {
  return run_operator("sinkhorn", context, [&](Operands& operands) {
    core::SinkhornCall call = sinkhorn_inputs(operands, logits, variant);
    call.comb = operands.output("comb", comb, {call.logits.shape, call.logits, PLAIT_FP32});
    operands.launch(&Backend::sinkhorn, call);
  });
}
