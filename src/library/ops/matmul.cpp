// Matmul: check the arguments, then launch.
#include "ops/matmul.h"

#include "tuning/table.h"

namespace plait::ops {
namespace {

void require_type(const char* subject, plait_dtype dtype, const View& a, bool may_be_fp32) {
  if (dtype == a.dtype || (may_be_fp32 && dtype == PLAIT_FP32)) return;
  require_dtype("out", dtype);
  core::fail(PLAIT_INVALID_TYPE, subject, core::name_of(dtype), "; expected a's, which is ",
             core::name_of(a.dtype), may_be_fp32 && a.dtype != PLAIT_FP32 ? ", or fp32" : "");
}

}  // namespace

core::MatmulCall matmul_inputs(Operands& operands, const plait_tensor* a, const plait_tensor* b,
                               const plait_tensor* bias) {
  core::MatmulCall call;
  call.a = operands.input("a", a);
  call.b = operands.weights("b", b);
  require(call.a.rank() >= 1, "a has shape []; expected [..., K]");
  require(call.b.rank() == 2 && call.b.shape[0] == call.a.shape[-1], "b has shape ", call.b.shape,
          "; expected [", call.a.shape[-1], ", N], as a has shape ", call.a.shape);
  require_type("b has dtype ", call.b.dtype, call.a, false);
  const int64_t rows = call.a.shape.first(call.a.rank() - 1).product();
  require(std::max({rows, call.b.shape[0], call.b.shape[1]}) <= PLAIT_MAX_MATMUL_SIZE,
          "a has shape ", call.a.shape, " and b has shape ", call.b.shape,
          "; the limit of M, N and K is ", PLAIT_MAX_MATMUL_SIZE);
  call.bias = operands.optional("bias", bias, {{call.b.shape[1]}, call.b});
  if (call.bias) require_type("bias has dtype ", call.bias.dtype, call.a, true);
  return call;
}

View matmul_output(Operands& operands, const core::MatmulCall& call, const plait_tensor* out,
                   const Shape& rows) {
  require_struct("out", out, offsetof(plait_tensor, panel_stride));
  const bool is_open = is_request(out) && out->dtype == PLAIT_NO_DTYPE;
  const plait_dtype dtype = is_open ? call.a.dtype : out->dtype;
  require_type(is_request(out) ? "out_dtype is " : "out has dtype ", dtype, call.a, true);
  return operands.output("out", out, {rows + Shape{call.b.shape[1]}, call.a, dtype});
}

}  // namespace plait::ops

using namespace plait;
using namespace plait::ops;

plait_status plait_matmul(const plait_tensor* a, const plait_tensor* b, const plait_tensor* bias,
                          const plait_tensor* out, int64_t split_k, const plait_context* context) {
  return run_operator("matmul", context, [&](Operands& operands) {
    core::MatmulCall call = matmul_inputs(operands, a, b, bias);
    require(split_k >= 0, "split_k is ", split_k, "; expected at least 1, or 0 for automatic");
    call.out = matmul_output(operands, call, out, call.a.shape.first(call.a.rank() - 1));
    operands.context.plan = {.split_k = split_k};
    tuning::consult(operands.context, call.a.device,
                    [&] { return tuning::product_key(tuning::Op::kMatmul, call.a, call.b); });
    operands.launch(&Backend::matmul, call);
  });
}
