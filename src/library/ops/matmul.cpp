// Matmul: check the arguments, then launch.
#include "ops/matmul.h"

#include "ops/arguments.h"
#include "ops/guard.h"
#include "tuning/table.h"

namespace plait::ops {
namespace {

using core::require;
using core::View;

void require_type(const View& view, const View& a, bool may_be_fp32) {
  if (view.dtype == a.dtype || (may_be_fp32 && view.dtype == PLAIT_FP32)) return;
  core::fail(PLAIT_INVALID_TYPE, view.name, " has dtype ", core::name_of(view.dtype),
             "; expected a's, which is ", core::name_of(a.dtype),
             may_be_fp32 && a.dtype != PLAIT_FP32 ? ", or fp32" : "");
}

}  // namespace

core::MatmulCall matmul_inputs(const plait_tensor* a, const plait_tensor* b,
                               const plait_tensor* bias) {
  core::MatmulCall call;
  call.a = view_of("a", a);
  call.b = view_of("b", b);
  require(call.a.rank() >= 1, "a has shape []; expected [..., K]");
  require(call.b.rank() == 2 && call.b.shape[0] == call.a.shape[-1], "b has shape ", call.b.shape,
          "; expected [", call.a.shape[-1], ", N], as a has shape ", call.a.shape);
  require_type(call.b, call.a, false);
  const int64_t rows = call.a.shape.first(call.a.rank() - 1).product();
  require(std::max({rows, call.b.shape[0], call.b.shape[1]}) <= PLAIT_MAX_MATMUL_SIZE,
          "a has shape ", call.a.shape, " and b has shape ", call.b.shape,
          "; the limit of M, N and K is ", PLAIT_MAX_MATMUL_SIZE);
  if (bias != nullptr) {
    call.bias = view_of("bias", bias, {call.b.shape[1]}, call.b);
    require_type(call.bias, call.a, true);
  }
  return call;
}

View matmul_output(const core::MatmulCall& call, const plait_tensor* out, const core::Shape& rows) {
  const View result = view_of("out", out);
  require_type(result, call.a, true);
  const core::Shape shape = rows + core::Shape{call.b.shape[1]};
  require(result.shape == shape, "out has shape ", result.shape, "; expected ", shape,
          ", as a has shape ", call.a.shape, " and b has shape ", call.b.shape);
  return output_of("out", out, shape, result.dtype, call.a);
}

}  // namespace plait::ops

using namespace plait;
using namespace plait::ops;

plait_status plait_matmul(const plait_tensor* a, const plait_tensor* b, const plait_tensor* bias,
                          const plait_tensor* out, int64_t split_k, const plait_context* given) {
  return guard("matmul", [&] {
    core::MatmulCall call = matmul_inputs(a, b, bias);
    call.out = matmul_output(call, out, call.a.shape.first(call.a.rank() - 1));
    require(split_k >= 0, "split_k is ", split_k, "; expected at least 1, or 0 for automatic");
    const core::Backend& backend = backend_for({&call.out}, {&call.a, &call.b, &call.bias});
    core::Context context = context_of(given);
    context.plan = {.split_k = split_k};
    tuning::consult(context, call.a.device,
                    [&] { return tuning::product_key(tuning::Op::kMatmul, call.a, call.b); });
    backend.matmul(call, context);
  });
}
