// Attention: check the arguments, then launch.
#include <cfloat>
#include <cmath>

#include "ops/operands.h"

using namespace plait;
using namespace plait::ops;

namespace {

// As [B, H, queries, keys], with a stride of 0 where it is shared.
View mask_of(Operands& operands, const plait_tensor* tensor, const Shape& scores) {
  if (tensor == nullptr) return {};
  const View given =
      operands.input("mask", tensor, {PLAIT_FP32, PLAIT_FP16, PLAIT_BF16, PLAIT_BOOL});
  View mask = given;
  while (mask.rank() < 4) mask = mask.with_unit_axis(0);
  bool fits = mask.rank() == 4 && mask.shape[3] == scores[3];
  for (int axis = 0; axis < 3; ++axis)
    fits = fits && (mask.shape[axis] == 1 || mask.shape[axis] == scores[axis]);
  require(fits, "mask has shape ", given.shape, "; expected ", scores,
          ", or 1 for any size but the last");
  return mask;
}

}  // namespace

plait_status plait_attention(const plait_tensor* q, const plait_tensor* k, const plait_tensor* v,
                             const plait_tensor* mask, const plait_tensor* sinks, int32_t causal,
                             int64_t window, double scale, const plait_tensor* out,
                             const plait_context* context) {
  return run_operator("attention", context, [&](Operands& operands) {
    core::AttentionCall call;
    const Shape& queries = (call.q = operands.input("q", q)).shape;
    require(queries.size() == 4, "q has shape ", queries, "; expected [B, H, queries, D]");
    const Shape& keys = (call.k = operands.input("k", k, Dtypes{call.q.dtype})).shape;
    require(keys.size() == 4 && keys[0] == queries[0] && keys[3] == queries[3] && keys[1] > 0 &&
                queries[1] % keys[1] == 0,
            "k has shape ", keys, "; expected [", queries[0], ", a divisor of ", queries[1],
            ", keys, ", queries[3], "], as q has shape ", queries);
    require(std::max({queries[2], keys[2], keys[3]}) <= PLAIT_MAX_POSITIONS, "q has shape ",
            queries, " and k has shape ", keys, "; the limit of queries, keys and D is ",
            PLAIT_MAX_POSITIONS);
    const Shape& values = (call.v = operands.input("v", v, Dtypes{call.q.dtype})).shape;
    require(values.size() == 4 && values.first(3) == keys.first(3), "v has shape ", values,
            "; expected k's, which is ", keys, ", with any last size");
    call.mask = mask_of(operands, mask, queries.first(3) + Shape{keys[2]});
    call.sinks = operands.optional("sinks", sinks, {{queries[1]}, call.q});
    require(window >= 0, "window is ", window, "; expected at least 1, or 0 for none");
    require(std::abs(scale) <= FLT_MAX, "scale is ", scale, "; expected a finite number");
    call.is_causal = causal != 0;
    call.window = core::min(window, queries[2] + keys[2]);
    call.scale = static_cast<float>(scale);
    call.out =
        operands.output("out", out, {queries.first(3) + Shape{values[3]}, call.q, call.q.dtype});
    operands.launch(&Backend::attention, call);
  });
}
