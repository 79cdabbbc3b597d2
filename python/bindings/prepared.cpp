// Prepared weights.
#include <nanobind/stl/array.h>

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

std::optional<Borrowed> borrow_optional(const Frontend& frontend, const char* name,
                                        nb::handle array, Access access) {
  return array.is_none() ? std::nullopt : std::optional(frontend.borrow(name, array, access));
}

OptionalTensor tensor_of(const std::optional<Borrowed>& array) {
  return array ? OptionalTensor(array->tensor) : std::nullopt;
}

nb::object describe(const plait_tensor& tensor) {
  return nb::make_tuple(to_tuple({tensor.shape, tensor.rank}), static_cast<int>(tensor.dtype));
}

// Also returns the shape and type of the weight and of its scales, which unpacking needs.
nb::tuple prepare_linear(const Frontend& frontend, nb::handle weight, nb::handle scales,
                         const std::array<int64_t, 4>& layout) {
  const Borrowed codes = frontend.borrow("weight", weight, Access::kRead);
  const auto factors = borrow_optional(frontend, "scales", scales, Access::kRead);
  Placement placement;
  frontend.place(placement);
  const Prepared packed = [&] {
    const WithoutGil released;
    return plait::prepare_linear(codes.tensor, {tensor_of(factors), layout[0], layout[1]},
                                 placement.context, {layout[2], layout[3]});
  }();
  return nb::make_tuple(packed, describe(codes.tensor),
                        factors ? describe(factors->tensor) : nb::none());
}

void unpack_linear(const Frontend& frontend, const Prepared& packed, nb::handle weight,
                   nb::handle scales) {
  const Borrowed codes = frontend.borrow("weight", weight, Access::kWrite);
  const auto factors = borrow_optional(frontend, "scales", scales, Access::kWrite);
  const WithoutGil released;
  plait::unpack_linear(packed, codes.tensor, tensor_of(factors));
}

// An array that shares the snapshot's memory: the matrix, its panels [N / 32, K, 32], or the bytes
// of a packed weight.
template <class... Framework>
auto share(const Prepared& prepared, uint8_t dlpack_code) {
  const Tensor tensor = prepared.tensor();
  const auto rows = static_cast<size_t>(tensor.shape[0]);
  if (tensor.panel_stride == PLAIT_PACKED)
    return nb::ndarray<Framework...>(tensor.data, {rows}, nb::find(prepared), {},
                                     nb::dtype<uint8_t>());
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
  frontend.def("prepare", &prepare, nb::arg().none())
      .def("prepare_linear", &prepare_linear, nb::arg().none(), nb::arg().none(), nb::arg())
      .def("unpack_linear", &unpack_linear, nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace plait::python
