// One call from Python into the C interface: borrows its arguments and makes its results.
#pragma once

#include <array>
#include <optional>

#include "frontend.h"

namespace plait::python {

// Nothing where the shape cannot be worked out. The C interface then finds the faulty input first,
// and says what is wrong with it.
using MaybeShape = std::optional<Shape>;

inline MaybeShape shape_of(const plait_tensor* tensor) {
  if (tensor->rank > PLAIT_MAX_RANK) return std::nullopt;
  return Shape(tensor->shape, tensor->rank);
}

struct Result {
  nb::object array = nb::none();
  const plait_tensor* tensor = nullptr;
};

class Call {
 public:
  explicit Call(const Frontend& frontend) : frontend_(frontend) {}

  const plait_tensor* input(const char* name, nb::handle array) {
    return keep(frontend_.borrow(name, array, Access::kRead));
  }
  const plait_tensor* optional(const char* name, nb::handle array) {
    return array.is_none() ? nullptr : input(name, array);
  }
  // An optional array, or prepared weights.
  const plait_tensor* weights(const char* name, nb::handle array) {
    if (!nb::isinstance<Prepared>(array)) return optional(name, array);
    return keep({nb::cast<const Prepared&>(array).tensor(), nb::borrow(array)});
  }

  // A new array, unless `out` is one.
  Result result(const MaybeShape& shape, plait_dtype dtype, nb::handle out = nb::handle());

  // Calls function(arguments..., context) without the GIL.
  template <class Function, class... Arguments>
  void run(Function function, Arguments... arguments) const {
    with_context([&](const Context& context) { throw_on_error(function(arguments..., &context)); });
  }

  template <class Body>
  auto with_context(const Body& body) const {
    Placement placement;
    placement.device = device();
    frontend_.place(placement);
    const WithoutGil released;
    return body(placement.context);
  }

 private:
  // The first argument's. The C interface refuses any other that differs.
  [[nodiscard]] Device device() const {
    const plait_tensor& first = borrowed_[0].tensor;
    return count_ > 0 ? Device{first.device, first.device_index} : Device{};
  }

  const plait_tensor* keep(Borrowed borrowed) {
    return &(borrowed_.at(count_++) = std::move(borrowed)).tensor;
  }

  const Frontend& frontend_;
  std::array<Borrowed, 28> borrowed_;
  size_t count_ = 0;
};

// Binds a function whose arguments may all be None, so that a None in the wrong place reaches code
// that can name it.
template <class Return, class... Arguments>
void def(nb::module_& module, const char* name, Return (*function)(Arguments...)) {
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

template <class Return, class... Arguments>
void def(nb::class_<Frontend>& frontend, const char* name,
         Return (*method)(const Frontend&, Arguments...)) {
  frontend.def(name, method, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace plait::python
