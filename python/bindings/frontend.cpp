#include "frontend.h"

#include <algorithm>

namespace plait::python {
namespace {

std::string describe(nb::handle array, const char* attribute) {
  return nb::str(nb::getattr(array, attribute, nb::str("unknown"))).c_str();
}

plait_dtype dtype_of(const char* name, nb::handle array, nb::dlpack::dtype dtype) {
  for (const core::TypeInfo& type : core::kAllTypes) {
    if (dtype.code == type.dlpack_code && dtype.bits == 8 * core::size_of(type.dtype) &&
        dtype.lanes == 1)
      return type.dtype;
  }
  refuse_dtype(name, array);
}

}  // namespace

nb::tuple to_tuple(const Shape& shape) {
  auto sizes = nb::steal<nb::tuple>(PyTuple_New(shape.size()));
  for (int axis = 0; axis < shape.size(); ++axis) {
    PyTuple_SetItem(sizes.ptr(), axis, nb::int_(shape[axis]).release().ptr());
  }
  return sizes;
}

void refuse_dtype(const char* name, nb::handle array) {
  std::string message =
      std::string(name) + " has dtype " + describe(array, "dtype") + "; expected ";
  for (const core::TypeInfo& type : core::kTypes) {
    message += &type == &core::kTypes.front() ? "" : &type == &core::kTypes.back() ? " or " : ", ";
    message += type.full_name;
  }
  throw nb::type_error(message.c_str());
}

void refuse_object(const char* name, nb::handle object, const char* expected) {
  const std::string what =
      object.is_none() ? "None" : "of type " + describe(object.type(), "__name__");
  throw nb::type_error((std::string(name) + " is " + what + "; expected " + expected).c_str());
}

void require_storage(const char* name, const plait_tensor& view, nb::handle array,
                     std::optional<Storage> known) {
  auto [last, bytes] =
      known ? *known
            : Storage{nb::cast<int64_t>(array.attr("storage_offset")()),
                      nb::cast<int64_t>(array.attr("untyped_storage")().attr("nbytes")())};
  for (int axis = 0; axis < view.rank && axis < PLAIT_MAX_RANK; ++axis) {
    if (view.shape[axis] == 0) return;
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  const int64_t needed = (last + 1) * core::size_of(view.dtype);
  if (needed > bytes)
    refuse("{} needs {} bytes of storage, but that has been resized to {}", name, needed, bytes);
}

plait_tensor from_dlpack(const char* name, nb::handle array, const nb::dlpack::dltensor& tensor) {
  const int32_t device = tensor.device.device_type;
  const bool is_host = device == nb::device::cpu::value || device == nb::device::cuda_host::value;
  if (!is_host && device != nb::device::cuda::value)
    refuse("{} is on device {}; expected the CPU or a CUDA device", name,
           nb::getattr(array, "device", nb::str("unknown")));
  std::byte* const data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  plait_tensor result =
      plait_dense(data, dtype_of(name, array, tensor.dtype), tensor.ndim, tensor.shape);
  result.device = is_host ? PLAIT_CPU : PLAIT_CUDA;
  result.device_index = is_host ? 0 : tensor.device.device_id;
  if (tensor.strides != nullptr && tensor.ndim <= PLAIT_MAX_RANK) {
    std::copy_n(tensor.strides, tensor.ndim, result.strides);
  }
  return result;
}

}  // namespace plait::python
