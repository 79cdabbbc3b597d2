#include "dlpack.h"

namespace plait::python {
namespace {

// What a capsule holds, before DLPack 1.0 and since.
struct Unversioned {
  nb::dlpack::dltensor tensor;
  void* context;
  void (*release)(Unversioned* self);
};

struct Versioned {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*release)(Versioned* self);
  uint64_t flags;  // from here on, another major version may differ
  nb::dlpack::dltensor tensor;
};

constexpr uint64_t kIsReadOnly = 1;
constexpr uint64_t kIsCopied = 2;

nb::object ask_for_capsule(const char* name, nb::handle array) {
  const nb::object method = array.attr("__dlpack__");
  try {
    try {
      return method(nb::arg("max_version") = nb::make_tuple(1, 0));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
      return method();
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    nb::raise_from(error, PyExc_TypeError,
                   "%s is of type %s; expected an array that DLPack can export", name,
                   nb::type_name(array.type()).c_str());
  }
}

// Takes the contents out of the capsule, which then no longer frees them.
template <class Managed>
std::pair<const Managed*, nb::object> consume(nb::handle capsule, const char* kind,
                                              const char* used) {
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kind));
  PyCapsule_SetName(capsule.ptr(), used);
  return {managed, nb::capsule(managed, [](void* held) noexcept {
            auto* const self = static_cast<Managed*>(held);
            const nb::error_scope keeps_any_exception;
            if (self->release != nullptr) self->release(self);
          })};
}

}  // namespace

Exported export_array(const char* name, nb::handle array) {
  const nb::object capsule = ask_for_capsule(name, array);
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    const auto [managed, owner] = consume<Unversioned>(capsule, "dltensor", "used_dltensor");
    return {&managed->tensor, "its DLPack is older than 1.0, and cannot say that it may be", owner};
  }
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") == 0)
    refuse_object(name, array, "an array that DLPack can export");
  const auto [managed, owner] =
      consume<Versioned>(capsule, "dltensor_versioned", "used_dltensor_versioned");
  if (managed->major != 1) {
    refuse("{} has DLPack version {}; expected 1", name, managed->major);
  }
  if ((managed->flags & kIsReadOnly) != 0) return {&managed->tensor, "it is read-only", owner};
  return {&managed->tensor, (managed->flags & kIsCopied) != 0 ? kOnlyCopies : nullptr, owner};
}

}  // namespace plait::python
