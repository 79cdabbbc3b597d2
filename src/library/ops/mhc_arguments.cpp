#include "ops/mhc_arguments.h"

#include "ops/variant.h"

namespace plait::ops {

using core::require;

Streams::Streams(const char* name, const plait_tensor* tensor) : view(view_of(name, tensor)) {
  require(view.rank() >= 2 && view.shape[-2] >= 1 && view.shape[-2] <= PLAIT_MAX_STREAMS, name,
          " has shape ", view.shape, "; expected [..., n, D] with n from 1 to ", PLAIT_MAX_STREAMS);
}

core::PreCall pre_inputs(const Streams& x, const plait_mhc_params* params, Site site) {
  require_struct("params", params);
  const int64_t n = x.view.shape[-2];
  const int64_t width = x.view.shape[-1];
  require(width >= 1, x.view.name, " has shape ", x.view.shape, "; expected D of at least 1");
  core::PreCall call;
  call.x = x.view;
  call.variant = variant_of(params->variant);
  if (params->norm_weight != nullptr) {
    call.norm = {x.input("norm_weight", params->norm_weight, {width}),
                 params->norm_eps == nullptr ? call.variant.rms_eps
                                             : epsilon_of("norm_eps", *params->norm_eps)};
  } else if (params->norm_eps != nullptr) {
    core::fail(PLAIT_INVALID_VALUE, "norm_eps is ", *params->norm_eps,
               ", but there is no norm_weight");
  }
  if (site == Site::kHead && call.variant.head == PLAIT_HEAD_MEAN) {
    require(
        params->fn == nullptr && params->scale == nullptr && params->base == nullptr &&
            params->saved == nullptr,
        "fn, scale, base or saved was given, but this variant's head is the mean and takes none");
    return call;
  }

  const bool is_identity = call.variant.comb == PLAIT_COMB_IDENTITY;
  const int64_t parts = site == Site::kHead ? 1 : is_identity ? 2 : 3;
  const core::Shape expected = {parts == 3 ? n * (n + 2) : n * parts, n * width};
  call.fn = view_of("fn", params->fn);
  require(call.fn.shape == expected, "fn has shape ", call.fn.shape, "; expected ", expected,
          ", as ", x.view.name, " has shape ", x.view.shape,
          parts == 1   ? " and this is a head"
          : parts == 2 ? " and the variant has no comb"
                       : "");
  call.scale = view_of("scale", params->scale, {parts}, call.fn);
  call.base = view_of("base", params->base, {expected[0]}, call.fn);
  if (params->saved != nullptr) {
    call.saved = x.fp32_output("saved", params->saved, x.tokens() + core::Shape{expected[0] + 1});
  }
  require(site != Site::kWeightsOnly || !call.norm.weight,
          "norm_weight was given, but there is no u to normalise");
  return call;
}

core::PostCall post_inputs(const Streams& x, const plait_tensor* y, const plait_tensor* post,
                           const plait_tensor* comb) {
  core::PostCall call;
  call.x = x.view;
  call.y = x.input("y", y, x.row());
  call.post = x.input("post", post, x.gates());
  if (comb != nullptr) call.comb = x.input("comb", comb, x.matrix());
  return call;
}

bool has_comb(const char* name, const plait_tensor* comb, const core::Variant& variant) {
  if (variant.comb != PLAIT_COMB_IDENTITY) return true;
  require(comb == nullptr, name, " was given, but this variant's comb is the identity");
  return false;
}

core::SinkhornCall sinkhorn_inputs(const plait_tensor* logits, const plait_variant* variant) {
  core::SinkhornCall call;
  call.logits = view_of("logits", logits);
  const core::Shape& shape = call.logits.shape;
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
