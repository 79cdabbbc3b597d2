// plait._core: the private extension under plait and plait.torch.
#include "mhc_arguments.h"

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

VariantFields variant_named(const char* name) {
  const Variant variant(name);
  return {static_cast<double>(variant.comb),
          static_cast<double>(variant.head),
          static_cast<double>(variant.iterations),
          variant.eps,
          variant.rms_eps,
          variant.post_gain,
          variant.post_eps};
}

using Code = nb::dlpack::dtype_code;

// The snapshot as an array that shares its memory.
template <class... Framework>
auto share(const Prepared& prepared, Code code) {
  const Tensor tensor = prepared.tensor();
  const std::array shape = {static_cast<size_t>(tensor.shape[0]),
                            static_cast<size_t>(tensor.shape[1])};
  const nb::dlpack::dtype dtype = {static_cast<uint8_t>(code),
                                   static_cast<uint8_t>(8 * core::size_of(tensor.dtype)), 1};
  return nb::ndarray<Framework...>(
      tensor.data, 2, shape.data(), nb::find(prepared), tensor.strides, dtype,
      tensor.device == PLAIT_CPU ? nb::device::cpu::value : nb::device::cuda::value,
      tensor.device_index);
}

auto to_dlpack(const Prepared& prepared) {
  return share(prepared, prepared.tensor().dtype == PLAIT_BF16 ? Code::Bfloat : Code::Float);
}

// As unsigned integers, since NumPy takes no bfloat16 this way, and the name of their real type.
nb::tuple to_bits(const Prepared& prepared) {
  return nb::make_tuple(share<nb::numpy>(prepared, Code::UInt),
                        core::name_of(prepared.tensor().dtype));
}

}  // namespace
}  // namespace plait::python

NB_MODULE(_core, module) {
  using namespace plait::python;
  nb::set_leak_warnings(false);  // torch's dispatcher keeps our frontend until the process ends
  nb::register_exception_translator(translate_error);
  module.attr("MAX_STREAMS") = PLAIT_MAX_STREAMS;
  module.def("stop_other_threads", &stop_other_threads);
  module.def("variant_named", &variant_named);
  nb::class_<plait::Prepared>(module, "Snapshot")
      .def("to_dlpack", &to_dlpack)
      .def("to_bits", &to_bits);

  nb::class_<Frontend> frontend(module, "Frontend");
  bind_numpy_frontend(module);
  bind_torch_frontend(module);
  bind_mhc(frontend);
  bind_mhc_backward(frontend);
  bind_matmul(frontend);
  bind_groups(module);
  bind_collectives(frontend);
  bind_tuning(module);
  bind_machine(module, frontend);
}
