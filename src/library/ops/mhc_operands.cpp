#include "ops/mhc_operands.h"

#include "ops/variant.h"

namespace plait::ops {

Streams::Streams(Operands& operands, const plait_tensor* x) : view(operands.input("x", x)) {
  require(view.rank() >= 2 && view.shape[-2] >= 1 && view.shape[-2] <= PLAIT_MAX_STREAMS,
          "x has shape ", view.shape, "; expected [..., n, D] with n from 1 to ",
          PLAIT_MAX_STREAMS);
}

core::PreCall pre_inputs(Operands& operands, const Streams& x, const plait_mhc_params* params,
                         Site site, Pass pass) {
  require_struct("params", params);
  const int64_t n = x.view.shape[-2];
  const int64_t width = x.view.shape[-1];
  require(width >= 1, x.view.name, " has shape ", x.view.shape, "; expected D of at least 1");
  core::PreCall call;
  call.x = x.view;
  call.variant = variant_of(params->variant);
  if (params->norm_weight != nullptr) {
    call.norm = {operands.input("norm_weight", params->norm_weight, {{width}, x.view}),
                 params->norm_eps == nullptr ? call.variant.rms_eps
                                             : epsilon_of("norm_eps", *params->norm_eps)};
  } else if (const double* const eps = params->norm_eps) {
    core::fail(PLAIT_INVALID_VALUE, "norm_eps is ", *eps, ", but there is no norm_weight");
  }
  if (site == Site::kHead && call.variant.head == PLAIT_HEAD_MEAN) {
    require(
        params->fn == nullptr && params->scale == nullptr && params->base == nullptr &&
            (params->saved == nullptr || is_request(params->saved)),
        "fn, scale, base or saved was given, but this variant's head is the mean and takes none");
    return call;
  }

  const bool is_identity = call.variant.comb == PLAIT_COMB_IDENTITY;
  const int64_t parts = site == Site::kHead ? 1 : is_identity ? 2 : 3;
  const Shape expected = {parts == 3 ? n * (n + 2) : n * parts, n * width};
  call.fn = operands.input("fn", params->fn);
  require(call.fn.shape == expected, "fn has shape ", call.fn.shape, "; expected ", expected,
          ", as ", x.view.name, " has shape ", x.view.shape,
          parts == 1   ? " and this is a head"
          : parts == 2 ? " and the variant has no comb"
                       : "");
  call.scale = operands.input("scale", params->scale, {{parts}, call.fn});
  call.base = operands.input("base", params->base, {{expected[0]}, call.fn});
  const Expected saved = x.per_token({expected[0] + 1}, PLAIT_FP32);
  if (pass == Pass::kBackward) {
    require(params->saved != nullptr, "params.saved is missing; the forward call fills it");
    call.saved = operands.input("saved", params->saved, saved);
  } else if (params->saved != nullptr) {
    call.saved = operands.output("saved", params->saved, saved);
  }
  require(site != Site::kWeightsOnly || !call.norm.weight,
          "norm_weight was given, but there is no u to normalise");
  return call;
}

core::PostCall post_inputs(Operands& operands, const Streams& x, const plait_tensor* y,
                           const plait_tensor* post, const plait_tensor* comb) {
  return {operands.input("y", y, x.row()),
          x.view,
          operands.input("post", post, x.gates()),
          operands.optional("comb", comb, x.matrix()),
          {}};
}

bool has_comb(const char* name, const plait_tensor* comb, const core::Variant& variant) {
  if (variant.comb != PLAIT_COMB_IDENTITY) return true;
  require(comb == nullptr || is_request(comb), name,
          " was given, but this variant's comb is the identity");
  return false;
}

core::SinkhornCall sinkhorn_inputs(Operands& operands, const plait_tensor* logits,
                                   const plait_variant* variant) {
  core::SinkhornCall call;
  call.logits = operands.input("logits", logits);
  const Shape& shape = call.logits.shape;
  require(shape.size() >= 2 && shape[-1] == shape[-2] && shape[-1] >= 1 &&
              shape[-1] <= PLAIT_MAX_STREAMS,
          "logits has shape ", shape, "; expected [..., n, n] with n from 1 to ",
          PLAIT_MAX_STREAMS);
  call.variant = variant_of(variant);
  require(call.variant.comb != PLAIT_COMB_IDENTITY,
          "variant.comb is the identity, as in hy4, which has no Sinkhorn step");
  return call;
}

}  // namespace plait::ops
