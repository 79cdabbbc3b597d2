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

// Gives a and b the same leading axes, with a stride of 0 where one is shared.
void broadcast_batch(View& a, View& b) {
  const Shape given_a = a.shape;
  const Shape given_b = b.shape;
  while (a.rank() < b.rank()) a = a.with_unit_axis(0);
  while (b.rank() < a.rank()) b = b.with_unit_axis(0);
  for (int axis = 0; axis < a.rank() - 2; ++axis) {
    require(a.shape[axis] == b.shape[axis] || a.shape[axis] == 1 || b.shape[axis] == 1,
            "a has shape ", given_a, " and b has shape ", given_b,
            ", whose leading axes do not broadcast");
    a.shape[axis] = b.shape[axis] = a.shape[axis] == 1 ? b.shape[axis] : a.shape[axis];
  }
}

// Items are products of their own. Those that share a b are rows of one.
void multiply_batch(Operands& operands, core::MatmulCall call, const plait_tensor* out) {
  const bool is_vector = call.a.rank() == 1;
  broadcast_batch(call.a, call.b);
  call.out =
      matmul_output(operands, call, out, call.a.shape.first(call.a.rank() - (is_vector ? 2 : 1)));
  if (is_vector) call.out = call.out.with_unit_axis(call.out.rank() - 1);
  if (!operands.proceed() || call.out.count() == 0) return;
  int axes = call.b.rank() - 2;
  while (axes > 0 && call.b.strides[axes - 1] == 0) --axes;
  const auto multiply = [&](int64_t item, const core::Context& context) {
    View b = call.b.item(item, axes);
    b = b.item(0, b.rank() - 2);
    operands.backend().matmul({call.a.item(item, axes), b, call.bias, call.out.item(item, axes)},
                              context);
  };
  const int64_t items = call.b.shape.first(axes).product();
  const core::Executor& executor = operands.context.executor;
  const bool is_shared_out = call.a.device.kind == PLAIT_CPU && items >= 4 * executor.threads() &&
                             call.out.count() >= (1 << 18) / (call.a.shape[-1] + 1);
  if (!is_shared_out) {
    for (int64_t item = 0; item < items; ++item) multiply(item, operands.context);
    return;
  }
  const plait_executor alone = {sizeof alone, nullptr, nullptr, 1};
  std::atomic<bool> has_memory = true;
  executor.for_each(items, executor.threads(), [&](int64_t item, int64_t /*worker*/) {
    try {
      multiply(item, {core::Executor(alone)});
    } catch (const std::bad_alloc&) {  // no task may throw
      has_memory = false;
    }
  });
  if (!has_memory) throw std::bad_alloc();
}

}  // namespace

core::MatmulCall matmul_inputs(Operands& operands, const plait_tensor* a, const plait_tensor* b,
                               const plait_tensor* bias, bool may_be_batch) {
  core::MatmulCall call;
  call.a = operands.input("a", a);
  call.b = operands.weights("b", b);
  require(call.a.rank() >= 1, "a has shape []; expected [..., K]");
  const int rank = call.b.rank();
  require((rank == 2 || (rank > 2 && may_be_batch)) && call.b.shape[-2] == call.a.shape[-1],
          "b has shape ", call.b.shape, "; expected [", rank > 2 && may_be_batch ? "..., " : "",
          call.a.shape[-1], ", N], as a has shape ", call.a.shape);
  require_type("b has dtype ", call.b.dtype, call.a, false);
  const int64_t rows = call.a.shape.first(call.a.rank() - 1).product();
  require(std::max({rows, call.b.shape[-2], call.b.shape[-1]}) <= PLAIT_MAX_MATMUL_SIZE,
          "a has shape ", call.a.shape, " and b has shape ", call.b.shape,
          "; the limit of M, N and K is ", PLAIT_MAX_MATMUL_SIZE);
  call.bias = operands.optional("bias", bias, {{call.b.shape[-1]}, call.b});
  if (call.bias) require_type("bias has dtype ", call.bias.dtype, call.a, true);
  return call;
}

View matmul_output(Operands& operands, const core::MatmulCall& call, const plait_tensor* out,
                   const Shape& rows) {
  require_struct("out", out);
  const bool is_open = is_request(out) && out->dtype == PLAIT_NO_DTYPE;
  const plait_dtype dtype = is_open ? call.a.dtype : out->dtype;
  require_type(is_request(out) ? "out_dtype is " : "out has dtype ", dtype, call.a, true);
  return operands.output("out", out, {rows + Shape{call.b.shape[-1]}, call.a, dtype});
}

}  // namespace plait::ops

using namespace plait;
using namespace plait::ops;

plait_status plait_matmul(const plait_tensor* a, const plait_tensor* b, const plait_tensor* bias,
                          const plait_tensor* out, int64_t split_k, const plait_context* context) {
  return run_operator("matmul", context, [&](Operands& operands) {
    core::MatmulCall call = matmul_inputs(operands, a, b, bias, true);
    require(split_k >= 0, "split_k is ", split_k, "; expected at least 1, or 0 for automatic");
    operands.context.plan = {.split_k = split_k};
    if (call.b.rank() > 2) return multiply_batch(operands, call, out);
    call.out = matmul_output(operands, call, out, call.a.shape.first(call.a.rank() - 1));
    tuning::consult(operands.context, call.a.device,
                    [&] { return tuning::product_key(tuning::Op::kMatmul, call.a, call.b); });
    operands.launch(&Backend::matmul, call);
  });
}
