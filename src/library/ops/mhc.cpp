// The dynamic mHC operators: check the arguments, then launch.
#include "ops/guard.h"
#include "ops/mhc_arguments.h"

using namespace plait;
using namespace plait::ops;
using tuning::Op;

namespace {

void set_weight_outputs(core::PreCall& call, const Streams& x, const char* post_name,
                        const plait_tensor* post, const char* comb_name, const plait_tensor* comb) {
  call.post = x.fp32_output(post_name, post, x.gates());
  if (has_comb(comb_name, comb, call.variant)) {
    call.comb = x.fp32_output(comb_name, comb, x.matrix());
  }
}

void run_pre(Op op, const core::PreCall& call, const plait_context* context) {
  const core::Backend& backend =
      backend_for({&call.u, &call.pre, &call.post, &call.comb, &call.saved},
                  {&call.x, &call.fn, &call.scale, &call.base, &call.norm.weight});
  if (call.fn) {
    backend.pre(nullptr, call, context_of(context, op, call.x));
  } else {
    backend.mix({.x = call.x, .pre = {}, .u = call.u, .norm = call.norm}, context_of(context));
  }
}

}  // namespace

plait_status plait_mhc_weights(const plait_tensor* x, const plait_mhc_params* params,
                               const plait_tensor* pre, const plait_tensor* post,
                               const plait_tensor* comb, const plait_context* context) {
  return guard("mhc_weights", [&] {
    const Streams streams("x", x);
    core::PreCall call = pre_inputs(streams, params, Site::kWeightsOnly);
    call.pre = streams.fp32_output("pre", pre, streams.gates());
    set_weight_outputs(call, streams, "post", post, "comb", comb);
    run_pre(Op::kMhcWeights, call, context);
  });
}

plait_status plait_mhc_mix(const plait_tensor* x, const plait_tensor* pre, const plait_tensor* u,
                           const plait_context* context) {
  return guard("mhc_mix", [&] {
    const Streams streams("x", x);
    core::MixCall call;
    call.x = streams.view;
    call.pre = streams.input("pre", pre, streams.gates());
    call.u = streams.output("u", u, streams.row());
    backend_for({&call.u}, {&call.x, &call.pre})
        .mix(call, context_of(context, Op::kMhcMix, call.x));
  });
}

plait_status plait_mhc_pre(const plait_tensor* x, const plait_mhc_params* params,
                           const plait_tensor* u, const plait_tensor* post,
                           const plait_tensor* comb, const plait_context* context) {
  return guard("mhc_pre", [&] {
    const Streams streams("x", x);
    core::PreCall call = pre_inputs(streams, params, Site::kSublayer);
    call.u = streams.output("u", u, streams.row());
    set_weight_outputs(call, streams, "post", post, "comb", comb);
    run_pre(Op::kMhcPre, call, context);
  });
}

plait_status plait_mhc_post(const plait_tensor* y, const plait_tensor* x, const plait_tensor* post,
                            const plait_tensor* comb, const plait_tensor* out,
                            const plait_context* context) {
  return guard("mhc_post", [&] {
    const Streams streams("x", x);
    core::PostCall call = post_inputs(streams, y, post, comb);
    call.out = streams.output("out", out, streams.view.shape);
    backend_for({&call.out}, {&call.y, &call.x, &call.post, &call.comb}, &call.x)
        .post(call, context_of(context, Op::kMhcPost, call.x));
  });
}

plait_status plait_mhc_post_pre(const plait_tensor* y, const plait_tensor* x,
                                const plait_tensor* post, const plait_tensor* comb,
                                const plait_mhc_params* params, const plait_tensor* out,
                                const plait_tensor* u, const plait_tensor* next_post,
                                const plait_tensor* next_comb, const plait_context* context) {
  return guard("mhc_post_pre", [&] {
    const Streams streams("x", x);
    core::PostCall first = post_inputs(streams, y, post, comb);
    core::PreCall call = pre_inputs(streams, params, Site::kSublayer);
    call.x = first.out = streams.output("out", out, streams.view.shape);
    call.u = streams.output("u", u, streams.row());
    set_weight_outputs(call, streams, "next_post", next_post, "next_comb", next_comb);
    backend_for({&first.out, &call.u, &call.post, &call.comb, &call.saved},
                {&first.y, &first.x, &first.post, &first.comb, &call.fn, &call.scale, &call.base,
                 &call.norm.weight},
                &first.x)
        .pre(&first, call, context_of(context, Op::kMhcPostPre, first.x));
  });
}

plait_status plait_mhc_head(const plait_tensor* x, const plait_mhc_params* params,
                            const plait_tensor* u, const plait_context* context) {
  return guard("mhc_head", [&] {
    const Streams streams("x", x);
    core::PreCall call = pre_inputs(streams, params, Site::kHead);
    call.u = streams.output("u", u, streams.row());
    run_pre(Op::kMhcHead, call, context);
  });
}

plait_status plait_sinkhorn(const plait_tensor* logits, const plait_variant* variant,
                            const plait_tensor* comb, const plait_context* context) {
  return guard("sinkhorn", [&] {
    core::SinkhornCall call = sinkhorn_inputs(logits, variant);
    call.comb = output_of("comb", comb, call.logits.shape, PLAIT_FP32, call.logits);
    backend_for({&call.comb}, {&call.logits}).sinkhorn(call, context_of(context));
  });
}
