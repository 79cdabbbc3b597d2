// plait._core: the private extension under plait and plait.torch.
#include <nanobind/stl/array.h>

#include "frontend.h"
#include "variant.h"

namespace plait::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetString(error.status() == PLAIT_INVALID_VALUE  ? PyExc_ValueError
                    : error.status() == PLAIT_INVALID_TYPE ? PyExc_TypeError
                                                           : PyExc_RuntimeError,
                    error.what());
  }
}

nb::list describe_types(const auto& table) {
  nb::list types;
  for (const core::TypeInfo& type : table) {
    types.append(nb::make_tuple(static_cast<int32_t>(type.dtype), type.name, type.full_name,
                                core::size_of(type.dtype)));
  }
  return types;
}

}  // namespace
}  // namespace plait::python

NB_MODULE(_core, module) {
  using namespace plait::python;
  nb::set_leak_warnings(false);  // torch's dispatcher keeps our frontend until the process ends
  nb::register_exception_translator(translate_error);
  module.attr("MAX_STREAMS") = PLAIT_MAX_STREAMS;
  module.attr("HAS_CUDA") = PLAIT_HAS_CUDA != 0;
  module.attr("STORAGE_TYPES") = describe_types(plait::core::kTypes);
  module.attr("ALL_TYPES") = describe_types(plait::core::kAllTypes);
  module.def("advise_huge_pages", [](uintptr_t address, size_t bytes) {
    plait_advise_huge_pages(std::bit_cast<void*>(address), bytes);
  });
  module.def("stop_other_threads", &stop_other_threads);
  module.def("variant_named", &variant_named);

  nb::class_<Frontend> frontend(module, "Frontend");
  bind_numpy_frontend(module);
  bind_torch_frontend(module);
  bind_shape_frontend(module);
  bind_operators(module, frontend);
  bind_prepared(module, frontend);
  bind_groups(module);
  bind_model(module);
  bind_tuning(module);
  bind_machine(module, frontend);
}
