// What differs between array libraries: how to read an array, how to make one, and whose threads
// or stream to run on. The operators' bindings are written once over this.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <utility>
#include <vector>

#include "core/view.h"
#include "gil.h"
#include "plait/plait.hpp"

namespace plait::python {

namespace nb = nanobind;
using core::Device;
using core::Shape;

enum class Access : uint8_t {
  kRead,
  kWrite,
  kNew,  // a result of our own making
};

// An array as the C interface sees it, and whatever keeps that view valid.
struct Borrowed {
  plait_tensor tensor;
  nb::object owner;
};

// A context, and the structs that it points to.
struct Placement {
  Device device;
  Context context;
  plait_executor executor{};
  plait_allocator allocator{};
  const void* frontend = nullptr;
  std::vector<std::pair<void*, void*>> lent;  // the allocator's: an address, and what owns it
};

class Frontend {
 public:
  Frontend() = default;
  Frontend(const Frontend&) = delete;
  Frontend& operator=(const Frontend&) = delete;
  virtual ~Frontend() = default;

  [[nodiscard]] virtual Borrowed borrow(const char* name, nb::handle array,
                                        Access access) const = 0;
  [[nodiscard]] virtual nb::object empty(const Shape& shape, plait_dtype dtype,
                                         Device device) const = 0;
  // Fills in the threads, stream and allocator for `placement.device`.
  virtual void place(Placement& /*placement*/) const {}
  // Whether a call ends once its arguments have passed.
  [[nodiscard]] virtual bool only_checks() const { return false; }
};

nb::tuple to_tuple(const Shape& shape);

// Checks what the C interface has no way to express: other types, other devices, too many axes.
plait_tensor from_dlpack(const char* name, nb::handle array, const nb::dlpack::dltensor& tensor);
struct Storage {
  int64_t offset, bytes;
};
// A torch view can outlive its memory: FSDP frees a weight by shrinking its storage to nothing.
void require_storage(const char* name, const plait_tensor& view, nb::handle array,
                     std::optional<Storage> known = {});
// Raises a ValueError, formatted as Python would.
[[noreturn]] void refuse(const char* format, const auto&... values) {
  throw nb::value_error(nb::str(format).format(values...).c_str());
}
[[noreturn]] void refuse_dtype(const char* name, nb::handle array);
[[noreturn]] void refuse_object(const char* name, nb::handle object, const char* expected);

void bind_numpy_frontend(nb::module_& module);
void bind_torch_frontend(nb::module_& module);
void bind_shape_frontend(nb::module_& module);
void bind_operators(nb::module_& module, nb::class_<Frontend>& frontend);
void bind_prepared(nb::module_& module, nb::class_<Frontend>& frontend);
void bind_groups(nb::module_& module);
void bind_model(nb::module_& module);
void bind_tuning(nb::module_& module);
void bind_machine(nb::module_& module, nb::class_<Frontend>& frontend);

}  // namespace plait::python
