// Puts arrays that have no data, as (plait_dtype, shape), through the library's checks. So a call
// that is traced, or that runs on another device, is refused in the same words as any other.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "frontend.h"

namespace plait::python {
namespace {

class ShapeFrontend final : public Frontend {
 public:
  [[nodiscard]] Borrowed borrow(const char* /*name*/, nb::handle array,
                                Access /*access*/) const override {
    const auto [dtype, shape] = nb::cast<std::pair<int32_t, std::vector<int64_t>>>(array);
    static const float unread = 0;
    return {Tensor(&unread, static_cast<plait_dtype>(dtype), shape), {}};
  }

  [[nodiscard]] nb::object empty(const Shape& shape, plait_dtype dtype,
                                 Device /*device*/) const override {
    return nb::make_tuple(static_cast<int32_t>(dtype), to_tuple(shape));
  }

  [[nodiscard]] bool only_checks() const override { return true; }
};

}  // namespace

void bind_shape_frontend(nb::module_& module) {
  nb::class_<ShapeFrontend, Frontend>(module, "ShapeFrontend").def(nb::init<>());
}

}  // namespace plait::python
