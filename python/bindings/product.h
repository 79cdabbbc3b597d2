// A matmul's arguments and result, from Python's form to C's.
#pragma once

#include "call.h"

namespace plait::python {

struct Product {
  Product(Call& call, nb::handle left, nb::handle right, nb::handle added)
      : a(call.input("a", left)),
        b(right.is_none() ? call.input("b", right) : call.weights("b", right)),
        bias(call.optional("bias", added)) {}

  // `shape` is a's, or what a collective makes of it. `out_dtype` is a plait_dtype, and none means
  // out's or else a's.
  Result result(Call& call, MaybeShape shape, int32_t out_dtype, nb::handle out) const {
    if (shape && a->rank >= 1 && b->rank == 2 && b->shape[0] == (*shape)[-1] &&
        b->shape[1] <= PLAIT_MAX_MATMUL_SIZE) {
      (*shape)[-1] = b->shape[1];
    } else {
      shape.reset();
    }
    if (out_dtype == PLAIT_NO_DTYPE) return call.result(shape, a->dtype, out);
    const auto wanted = static_cast<plait_dtype>(out_dtype);
    if (wanted != PLAIT_FP32 && wanted != a->dtype) {
      refuse("out_dtype is {}; expected a's, which is {}, or fp32", wanted, a->dtype);
    }
    Result made = call.result(shape, wanted, out);
    if (made.tensor != nullptr && made.tensor->dtype != wanted) {
      refuse("out has dtype {}, but out_dtype is {}", made.tensor->dtype, wanted);
    }
    return made;
  }

  const plait_tensor *a, *b, *bias;

 private:
  [[noreturn]] static void refuse(const char* format, plait_dtype first, plait_dtype second) {
    throw nb::type_error(
        nb::str(format).format(core::name_of(first), core::name_of(second)).c_str());
  }
};

}  // namespace plait::python
