// Takes NumPy arrays and any DLPack array, and returns NumPy arrays.
#include <array>
#include <cstring>

#include "dlpack.h"
#include "result_cache.h"

namespace plait::python {
namespace {

// What `__array_struct__` points to. NumPy exports bfloat16 this way and no other.
struct ArrayInterface {
  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides;  // in bytes
  void* data;
};
constexpr int kNativeByteOrder = 0x200;
constexpr int kWritable = 0x400;

[[noreturn]] void refuse_to_write(const char* name, const char* reason) {
  refuse("{} cannot be written: {}", name, reason);
}

// Only a torch tensor has this method, so torch is already imported.
bool is_inference_tensor_outside_its_mode(nb::handle array) {
  return nb::hasattr(array, "is_inference") && array.attr("is_inference")().is(Py_True) &&
         nb::module_::import_("torch").attr("is_inference_mode_enabled")().is(Py_False);
}

class NumpyFrontend final : public Frontend {
 public:
  NumpyFrontend() {
    const nb::module_ numpy = nb::module_::import_("numpy");
    ndarray_ = numpy.attr("ndarray");
    empty_ = numpy.attr("empty");
  }

  [[nodiscard]] Borrowed borrow(const char* name, nb::handle array, Access access) const override {
    if (!nb::isinstance(array, ndarray_)) return borrow_by_dlpack(name, array, access);
    if (!array.type().is(ndarray_) && nb::hasattr(array, "mask"))
      refuse_object(name, array, "an array without a mask");
    Borrowed borrowed = {{}, nb::borrow(array)};
    if (describe(name, array, access, borrowed.tensor)) return borrowed;
    // A field of a packed record array, say.
    if (access == Access::kWrite) refuse_to_write(name, "its strides are not whole elements");
    borrowed.owner = array.attr("copy")();
    describe(name, borrowed.owner, access, borrowed.tensor);
    return borrowed;
  }

  [[nodiscard]] nb::object empty(const Shape& shape, plait_dtype dtype,
                                 Device /*device*/) const override {
    ResultCache& cache = ResultCache::instance();
    const int64_t bytes = shape.product() * core::size_of(dtype);
    if (cache.wants(bytes)) return ndarray_(to_tuple(shape), numpy_dtype(dtype), cache.lend(bytes));
    return empty_(to_tuple(shape), numpy_dtype(dtype));
  }

 private:
  // NumPy's letter for one of its own types, or else 0.
  static char kind_of(const core::TypeInfo& type) {
    using enum nb::dlpack::dtype_code;
    const auto code = static_cast<nb::dlpack::dtype_code>(type.dlpack_code);
    return code == Float ? 'f' : code == Int ? 'i' : code == UInt ? 'u' : code == Bool ? 'b' : '\0';
  }

  // The others come from ml_dtypes, which can take seconds to load, so it waits until one is
  // wanted.
  const nb::object& numpy_dtype(plait_dtype dtype) const {
    nb::object& known = dtypes_.at(core::index_of(dtype));
    if (known) return known;
    const core::TypeInfo& type = *core::find_type(dtype);
    if (kind_of(type) == 0) nb::module_::import_("ml_dtypes");
    return known = nb::module_::import_("numpy").attr("dtype")(type.full_name);
  }

  plait_dtype dtype_of(const char* name, nb::handle array, const ArrayInterface& view) const {
    for (const core::TypeInfo& type : core::kAllTypes) {
      if ((view.flags & kNativeByteOrder) == 0 || view.item_size != core::size_of(type.dtype))
        continue;
      if (kind_of(type) != 0 ? view.kind == kind_of(type)
                             : std::strchr("iub", view.kind) == nullptr &&
                                   numpy_dtype(type.dtype).equal(array.attr("dtype")))
        return type.dtype;
    }
    refuse_dtype(name, array);
  }

  // Returns whether the strides are whole elements.
  bool describe(const char* name, nb::handle array, Access access, plait_tensor& tensor) const {
    const auto capsule = nb::cast<nb::capsule>(array.attr("__array_struct__"));
    const auto& view = *static_cast<const ArrayInterface*>(capsule.data());
    const plait_dtype dtype = dtype_of(name, array, view);
    if (access == Access::kWrite && (view.flags & kWritable) == 0) {
      refuse_to_write(name, "it is read-only");
    }
    tensor = {sizeof tensor, view.data, dtype, PLAIT_CPU, 0, view.rank, {}, {}, 0};
    for (int axis = 0; axis < view.rank && axis < PLAIT_MAX_RANK; ++axis) {
      if (view.shape[axis] > 1 && view.strides[axis] % view.item_size != 0) return false;
      tensor.shape[axis] = view.shape[axis];
      tensor.strides[axis] = view.strides[axis] / view.item_size;
    }
    return true;
  }

  static Borrowed borrow_by_dlpack(const char* name, nb::handle array, Access access) {
    if (!nb::hasattr(array, "__dlpack__")) refuse_object(name, array, "a NumPy or DLPack array");
    // Nothing here would carry a gradient, and nanobind would not ask.
    if (nb::getattr(array, "requires_grad", nb::none()).is(Py_True))
      refuse("{} requires a gradient; use plait.torch, or detach it", name);
    // DLPack has no word for torch's lazy negation, and torch exports the values without it.
    if (nb::hasattr(array, "is_neg") && array.attr("is_neg")().is(Py_True))
      refuse("{} is a negated view; use plait.torch, or call resolve_neg()", name);
    if (nb::cast<int32_t>(array.attr("__dlpack_device__")()[0]) == nb::device::cuda::value)
      refuse("{} is on a CUDA device, and these functions return NumPy arrays; use plait.torch",
             name);
    const Exported exported = export_array(name, array);
    if (access == Access::kWrite) {
      if (is_inference_tensor_outside_its_mode(array)) {
        throw std::runtime_error(
            std::string(name) +
            " is an inference tensor, which can be written only in inference mode");
      }
      if (exported.unwritable != nullptr) refuse_to_write(name, exported.unwritable);
      // An exporter may hand out a copy without saying so, which would take the result away.
      if (export_array(name, array).tensor->data != exported.tensor->data)
        refuse_to_write(name, kOnlyCopies);
    }
    const plait_tensor view = from_dlpack(name, array, *exported.tensor);
    if (nb::hasattr(array, "untyped_storage")) require_storage(name, view, array);
    return {view, exported.owner};
  }

  nb::object ndarray_;
  nb::object empty_;
  mutable std::array<nb::object, core::kAllTypes.size()> dtypes_;
};

}  // namespace

void bind_numpy_frontend(nb::module_& module) {
  nb::class_<NumpyFrontend, Frontend>(module, "NumpyFrontend").def(nb::init<>());
}

}  // namespace plait::python
