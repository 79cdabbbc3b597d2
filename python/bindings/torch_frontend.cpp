// Takes and returns torch tensors, on torch's own threads. Everything that it needs of torch is
// found at run time, so building needs no torch and one build serves every version from 2.10 on.
#include <dlfcn.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>

#include "frontend.h"

namespace plait::python {
namespace {

// The start of DLPack's C exchange table, major version 1.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const ExchangeApi* older;
  void* allocate;
  void* own_from_python;
  void* own_to_python;
  int (*view_from_python)(void* object, nb::dlpack::dltensor* out);
};

template <class Function>
void find_symbol(void* library, const char* name, Function*& function) {
  function = library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) {
    throw nb::import_error(
        (std::string("plait.torch needs torch 2.10 or later: there is no ") + name).c_str());
  }
}

class TorchFrontend final : public Frontend {
 public:
  TorchFrontend() {
    const nb::module_ torch = nb::module_::import_("torch");
    const auto path = nb::cast<std::string>(torch.attr("_C").attr("__file__"));
    void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    find_symbol(library, "torch_parallel_for", parallel_for_);
    find_symbol(library, "torch_get_num_threads", get_num_threads_);

    tensor_type_ = torch.attr("Tensor");
    const auto table = nb::cast<nb::capsule>(tensor_type_.attr("__dlpack_c_exchange_api__"));
    exchange_ = static_cast<const ExchangeApi*>(table.data());
    while (exchange_ != nullptr && exchange_->major != 1) exchange_ = exchange_->older;
    if (exchange_ == nullptr || exchange_->view_from_python == nullptr) {
      throw nb::import_error("this torch does not offer version 1 of DLPack's C exchange API");
    }

    // new_empty is quicker to parse than torch.empty, and ignores the default device.
    const auto maker = [&](const char* dtype) -> nb::object {
      return torch.attr("empty")(0, nb::arg("dtype") = torch.attr(dtype), nb::arg("device") = "cpu")
          .attr("new_empty");
    };
    new_empty_ = {nb::none(), maker("float32"), maker("float16"), maker("bfloat16")};
  }

  [[nodiscard]] Borrowed borrow(const char* name, nb::handle array,
                                Access /*access*/) const override {
    if (PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) == 0) {
      refuse_object(name, array, "a torch.Tensor");
    }
    nb::dlpack::dltensor tensor;
    if (exchange_->view_from_python(array.ptr(), &tensor) != 0) {
      nb::python_error cause;
      nb::raise_from(cause, PyExc_ValueError,
                     "%s has layout %s on device %s; expected a dense tensor on the CPU", name,
                     nb::str(array.attr("layout")).c_str(), nb::str(array.attr("device")).c_str());
    }
    return {from_dlpack(name, array, tensor), nb::borrow(array)};
  }

  [[nodiscard]] nb::object empty(const nb::tuple& shape, plait_dtype dtype) const override {
    return new_empty_[dtype](shape);
  }

  // Two spinning pools on the same cores would ruin both.
  [[nodiscard]] plait_executor executor() const override {
    uint32_t threads = 1;
    get_num_threads_(&threads);
    const auto run = [](void* self, int64_t count, plait_task task, void* argument) {
      return static_cast<const TorchFrontend*>(self)->parallel_for_(0, count, 1, task, argument);
    };
    return {sizeof(plait_executor), run, const_cast<TorchFrontend*>(this),
            static_cast<int32_t>(std::clamp<uint32_t>(threads, 1, PLAIT_MAX_THREADS))};
  }

 private:
  int32_t (*parallel_for_)(int64_t begin, int64_t end, int64_t grain, plait_task, void*) = nullptr;
  int32_t (*get_num_threads_)(uint32_t* threads) = nullptr;
  const ExchangeApi* exchange_ = nullptr;
  nb::object tensor_type_;
  std::array<nb::object, 4> new_empty_;
};

}  // namespace

void bind_torch_frontend(nb::module_& module) {
  nb::class_<TorchFrontend, Frontend>(module, "TorchFrontend").def(nb::init<>());
}

}  // namespace plait::python
