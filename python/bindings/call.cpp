#include "call.h"

#include "core/dtype.h"

namespace plait::python {

Result Call::result(const MaybeShape& shape, plait_dtype dtype, nb::handle out) {
  if (out.is_valid() && !out.is_none()) {
    return {nb::borrow(out), keep(frontend_.borrow("out", out, Access::kWrite))};
  }
  if (!shape) return {};
  // An expanded input can be vast at no cost. Refuse its result here, with the sizes.
  double bytes = static_cast<double>(core::size_of(dtype));
  for (const int64_t size : *shape) bytes *= static_cast<double>(size);
  if (bytes > 0x1p47) {
    throw nb::value_error(nb::str("a result of shape {} overflows the address space")
                              .format(to_tuple(*shape))
                              .c_str());
  }
  nb::object array = frontend_.empty(*shape, dtype, device());
  const plait_tensor* const tensor = keep(frontend_.borrow("result", array, Access::kNew));
  if (tensor->device == PLAIT_CPU)
    plait_advise_huge_pages(tensor->data, static_cast<size_t>(bytes));
  return {std::move(array), tensor};
}

}  // namespace plait::python
