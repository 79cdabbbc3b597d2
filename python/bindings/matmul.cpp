// Matmul, as a method of every frontend. All arguments are positional.
#include "call.h"

namespace plait::python {
namespace {

// `out_dtype` is a plait_dtype, and none means out's or else a's.
nb::object product(const Frontend& frontend, nb::handle a, nb::handle b, nb::handle bias,
                   int32_t out_dtype, int64_t split_k, nb::handle out) {
  Call call(frontend);
  const plait_tensor* const left = call.input("a", a);
  const plait_tensor* const right = b.is_none() ? call.input("b", b) : call.weights("b", b);
  MaybeShape shape = shape_of(left);
  if (shape && left->rank >= 1 && right->rank == 2 && right->shape[0] == (*shape)[-1] &&
      right->shape[1] <= PLAIT_MAX_MATMUL_SIZE) {
    (*shape)[-1] = right->shape[1];
  } else {
    shape.reset();
  }
  const auto wanted = static_cast<plait_dtype>(out_dtype);
  if (wanted != PLAIT_NO_DTYPE && wanted != PLAIT_FP32 && wanted != left->dtype) {
    throw nb::type_error(nb::str("matmul: out_dtype is {}; expected a's, which is {}, or fp32")
                             .format(core::name_of(wanted), core::name_of(left->dtype))
                             .c_str());
  }
  const Result result = call.result(shape, wanted == PLAIT_NO_DTYPE ? left->dtype : wanted, out);
  if (wanted != PLAIT_NO_DTYPE && result.tensor != nullptr && result.tensor->dtype != wanted) {
    throw nb::type_error(nb::str("matmul: out has dtype {}, but out_dtype is {}")
                             .format(core::name_of(result.tensor->dtype), core::name_of(wanted))
                             .c_str());
  }
  call.run(plait_matmul, left, right, call.optional("bias", bias), result.tensor, split_k);
  return result.array;
}

}  // namespace

void bind_matmul(nb::class_<Frontend>& frontend) { def(frontend, "matmul", &product); }

}  // namespace plait::python
