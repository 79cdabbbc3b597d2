// Matmul, as a method of every frontend. All arguments are positional.
#include "product.h"

namespace plait::python {
namespace {

nb::object multiply(const Frontend& frontend, nb::handle a, nb::handle b, nb::handle bias,
                    int32_t out_dtype, int64_t split_k, nb::handle out) {
  Call call(frontend);
  const Product product(call, a, b, bias);
  const Result result = product.result(call, shape_of(product.a), out_dtype, out);
  call.run(plait_matmul, product.a, product.b, product.bias, result.tensor, split_k);
  return result.array;
}

}  // namespace

void bind_matmul(nb::class_<Frontend>& frontend) { def(frontend, "matmul", &multiply); }

}  // namespace plait::python
