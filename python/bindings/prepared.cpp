// Prepared weights.
#include "frontend.h"

namespace plait::python {
namespace {

Prepared prepare(const Frontend& frontend, nb::handle w) {
  const Borrowed weights = frontend.borrow("w", w, Access::kRead);
  Placement placement;
  placement.device = {weights.tensor.device, weights.tensor.device_index};
  frontend.place(placement);
  const WithoutGil released;
  return Prepared(weights.tensor, placement.context);
}

// An array that shares the snapshot's memory: the matrix, or its panels [N / 32, K, 32].
template <class... Framework>
auto share(const Prepared& prepared, uint8_t dlpack_code) {
  const Tensor tensor = prepared.tensor();
  const auto rows = static_cast<size_t>(tensor.shape[0]);
  const auto columns = static_cast<size_t>(tensor.shape[1]);
  const bool has_panels = tensor.panel_stride != 0;
  const size_t width = has_panels ? PLAIT_PANEL_COLUMNS : columns;
  const std::array shape = {columns / PLAIT_PANEL_COLUMNS, rows, width};
  const std::array strides = {tensor.panel_stride, tensor.strides[0], tensor.strides[1]};
  const size_t first = has_panels ? 0 : 1;
  return nb::ndarray<Framework...>(
      tensor.data, 3 - first, &shape.at(first), nb::find(prepared), &strides.at(first),
      {dlpack_code, static_cast<uint8_t>(8 * core::size_of(tensor.dtype)), 1},
      tensor.device == PLAIT_CPU ? nb::device::cpu::value : nb::device::cuda::value,
      tensor.device_index);
}

auto to_dlpack(const Prepared& prepared) {
  return share(prepared, core::find_type(prepared.tensor().dtype)->dlpack_code);
}

// As unsigned integers, since NumPy takes no bfloat16 this way, and the name of their real type.
nb::tuple to_bits(const Prepared& prepared) {
  return nb::make_tuple(
      share<nb::numpy>(prepared, static_cast<uint8_t>(nb::dlpack::dtype_code::UInt)),
      core::name_of(prepared.tensor().dtype));
}

}  // namespace

void bind_prepared(nb::module_& module, nb::class_<Frontend>& frontend) {
  nb::class_<Prepared>(module, "Snapshot")
      .def("to_dlpack", &to_dlpack)
      .def("to_bits", &to_bits)
      .def_prop_ro("is_in_panels",
                   [](const Prepared& self) { return self.tensor().panel_stride != 0; });
  frontend.def("prepare", &prepare, nb::arg().none());
}

}  // namespace plait::python
