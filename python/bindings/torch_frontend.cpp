// Takes and returns torch tensors, on torch's own threads or streams. Everything that it needs of
// torch is found at run time, so building needs no torch and one build serves every version
// from 2.10 on.
#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "frontend.h"
#include "result_cache.h"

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
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

// The part of torch's stable C interface that we use. Each function returns 0 on success. Its
// numbers for the CPU and for CUDA are plait_device's.
struct StableApi {
  StableApi() {
    void* const library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&]<class Function>(const char* name, Function*& function) {
      if (library != nullptr) function = reinterpret_cast<Function*>(dlsym(library, name));
      return function != nullptr;
    };
    if (!find("torch_parallel_for", parallel_for) || !find("torch_get_num_threads", num_threads) ||
        !find("aoti_torch_empty_strided", empty_strided) ||
        !find("aoti_torch_get_data_ptr", data_of) ||
        !find("aoti_torch_delete_tensor_object", release)) {
      throw nb::import_error("plait.torch needs torch 2.10 or later");
    }
    find("torch_tensor_to_pyobject", to_python);
    find("torch_tensor_from_pyobject", from_python);
    find("aoti_torch_get_storage_offset", storage_offset);
    find("aoti_torch_get_storage_size", storage_bytes);
  }

  // Nothing, on an older torch. Asking through Python takes three times as long.
  [[nodiscard]] std::optional<Storage> storage_of(nb::handle array) const {
    void* tensor = nullptr;
    if (from_python == nullptr || from_python(array.ptr(), &tensor) != 0) return {};
    Storage storage{};
    const bool is_known =
        storage_offset(tensor, &storage.offset) == 0 && storage_bytes(tensor, &storage.bytes) == 0;
    release(tensor);
    return is_known ? std::optional(storage) : std::nullopt;
  }

  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, plait_task, void*) = nullptr;
  int32_t (*num_threads)(uint32_t* threads) = nullptr;
  int32_t (*empty_strided)(int64_t rank, const int64_t* shape, const int64_t* strides,
                           int32_t dtype, int32_t device, int32_t device_index,
                           void** tensor) = nullptr;
  int32_t (*data_of)(void* tensor, void** data) = nullptr;
  int32_t (*release)(void* tensor) = nullptr;
  int32_t (*to_python)(void* tensor, void* type, void** object) = nullptr;  // from torch 2.14
  int32_t (*from_python)(void* object, void** tensor) = nullptr;
  int32_t (*storage_offset)(void* tensor, int64_t* elements) = nullptr;
  int32_t (*storage_bytes)(void* tensor, int64_t* bytes) = nullptr;
};

class TorchFrontend final : public Frontend {
 public:
  TorchFrontend() {
    const nb::module_ torch = nb::module_::import_("torch");
    tensor_type_ = torch.attr("Tensor");
    parameter_type_ = torch.attr("nn").attr("Parameter");
    is_neg_ = tensor_type_.attr("is_neg");
    is_inference_ = tensor_type_.attr("is_inference");
    is_inference_mode_ = torch.attr("is_inference_mode_enabled");
    const auto table = nb::cast<nb::capsule>(tensor_type_.attr("__dlpack_c_exchange_api__"));
    exchange_ = static_cast<const ExchangeApi*>(table.data());
    while (exchange_ != nullptr && exchange_->major != 1) exchange_ = exchange_->older;
    if (exchange_ == nullptr || exchange_->view_from_python == nullptr) {
      throw nb::import_error("this torch does not offer version 1 of DLPack's C exchange API");
    }
    empty_ = torch.attr("empty");
    from_buffer_ = torch.attr("frombuffer");
    for (const core::TypeInfo& type : core::kTypes)
      dtypes_.at(core::index_of(type.dtype)) = torch.attr(type.full_name);
    devices_ = {torch.attr("device")("cpu"), torch.attr("device")};
  }

  [[nodiscard]] Borrowed borrow(const char* name, nb::handle array, Access access) const override {
    if (!is_tensor(array)) refuse_object(name, array, "a torch.Tensor");
    nb::dlpack::dltensor tensor;
    if (exchange_->view_from_python(array.ptr(), &tensor) != 0) {
      PyErr_Clear();  // torch's message names no argument
      refuse("{0} has layout {1.layout} on device {1.device}; expected a dense CPU or CUDA tensor",
             name, array);
    }
    plait_tensor view = from_dlpack(name, array, tensor);
    if (access != Access::kNew) require_storage(name, view, array, stable_.storage_of(array));
    return {view, nb::borrow(array)};
  }

  [[nodiscard]] nb::object empty(const Shape& shape, plait_dtype dtype,
                                 Device device) const override {
    ResultCache& cache = ResultCache::instance();
    const int64_t bytes = shape.product() * core::size_of(dtype);
    if (device.kind != PLAIT_CPU || !cache.wants(bytes)) return fresh(shape, dtype, device);
    const nb::object flat =
        from_buffer_(cache.lend(bytes), nb::arg("dtype") = dtypes_.at(core::index_of(dtype)));
    // `data` is the same tensor, but autograd does not take it for a view.
    return flat.attr("view")(to_tuple(shape)).attr("data");
  }

  void place(Placement& placement) const override {
    placement.frontend = this;
    if (placement.device.kind == PLAIT_CPU) {
      placement.executor = executor();
      placement.context.executor = &placement.executor;
      return;
    }
    if (exchange_->current_stream(nb::device::cuda::value, placement.device.index,
                                  &placement.context.stream) != 0) {
      throw nb::python_error();
    }
    placement.allocator = {sizeof(plait_allocator), allocate, release, &placement};
    placement.context.allocator = &placement.allocator;
  }

  // Whether every tensor among `arguments` is ordinary memory that needs no gradient, of a type
  // and on a device that has a kernel, and the same goes for `out`, which may be written now.
  [[nodiscard]] bool are_ordinary(const nb::tuple& arguments, nb::handle out, bool recording,
                                  bool has_cuda_kernel) const {
    if (is_tensor(out) && (!is_ordinary(out, recording, has_cuda_kernel) || !is_writable(out)))
      return false;
    return std::all_of(arguments.begin(), arguments.end(), [&](nb::handle value) {
      return !is_tensor(value) || value.is(out) || is_ordinary(value, recording, has_cuda_kernel);
    });
  }

 private:
  // Through Python, one token's four results would take a fifth of the whole call.
  [[nodiscard]] nb::object fresh(const Shape& shape, plait_dtype dtype, Device device) const {
    Shape strides = shape;
    for (int64_t axis = shape.size() - 1, stride = 1; axis >= 0; --axis) {
      strides[static_cast<int>(axis)] = stride;
      stride *= std::max<int64_t>(shape[static_cast<int>(axis)], 1);
    }
    void* tensor = nullptr;
    void* object = nullptr;
    if (stable_.to_python != nullptr &&
        stable_.empty_strided(shape.size(), shape.begin(), strides.begin(),
                              core::find_type(dtype)->torch_code, device.kind, device.index,
                              &tensor) == 0) {
      stable_.to_python(tensor, nullptr, &object);
      stable_.release(tensor);
    }
    // Python's route also turns a failure into the exception that torch's users expect.
    if (object != nullptr) return nb::steal(static_cast<PyObject*>(object));
    return empty_(to_tuple(shape), nb::arg("dtype") = dtypes_.at(core::index_of(dtype)),
                  nb::arg("device") =
                      device.kind == PLAIT_CPU ? devices_[0] : devices_[1]("cuda", device.index));
  }

  [[nodiscard]] bool is_writable(nb::handle value) const {
    return is_inference_(value).is(Py_False) || is_inference_mode_().is(Py_True);
  }

  [[nodiscard]] bool is_ordinary(nb::handle value, bool recording, bool has_cuda_kernel) const {
    if (!value.type().is(tensor_type_) && !value.type().is(parameter_type_)) return false;
    if (recording && value.attr(requires_grad_).is(Py_True)) return false;
    nb::dlpack::dltensor tensor;
    if (exchange_->view_from_python(value.ptr(), &tensor) != 0) {
      PyErr_Clear();
      return false;
    }
    const int32_t device = tensor.device.device_type;
    const bool is_integer = tensor.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Int);
    // A tensor without memory may still have values, as autograd's lazy zeros do.
    return (device == nb::device::cpu::value ||
            (device == nb::device::cuda::value && has_cuda_kernel)) &&
           (tensor.dtype.bits <= 32 || is_integer) && tensor.data != nullptr &&
           !is_neg_(value).is(Py_True);
  }

  // Two spinning pools on the same cores would ruin both.
  [[nodiscard]] plait_executor executor() const {
    uint32_t threads = 1;
    stable_.num_threads(&threads);
    const auto run = [](void* self, int64_t count, plait_task task, void* argument) {
      return static_cast<const TorchFrontend*>(self)->stable_.parallel_for(0, count, 1, task,
                                                                           argument);
    };
    return {sizeof(plait_executor), run, const_cast<TorchFrontend*>(this),
            static_cast<int32_t>(std::clamp<uint32_t>(threads, 1, PLAIT_MAX_THREADS))};
  }

  // Temporary memory comes from torch's cache, which knows its streams and graphs.
  static void* allocate(void* state, size_t bytes) {
    constexpr int32_t kByteType = 0;
    auto& placement = *static_cast<Placement*>(state);
    const StableApi& stable = static_cast<const TorchFrontend*>(placement.frontend)->stable_;
    auto& [data, tensor] = placement.lent.emplace_back();
    const auto size = static_cast<int64_t>(bytes);
    const int64_t stride = 1;
    if (stable.empty_strided(1, &size, &stride, kByteType, PLAIT_CUDA, placement.device.index,
                             &tensor) == 0) {
      stable.data_of(tensor, &data);
    }
    return data;
  }

  static void release(void* state, void* memory) {
    const auto& placement = *static_cast<Placement*>(state);
    for (const auto& [data, tensor] : placement.lent) {
      if (data == memory)
        static_cast<const TorchFrontend*>(placement.frontend)->stable_.release(tensor);
    }
  }

  [[nodiscard]] bool is_tensor(nb::handle value) const {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) !=
           0;
  }

  StableApi stable_;
  const ExchangeApi* exchange_ = nullptr;
  nb::object tensor_type_, parameter_type_, is_neg_, is_inference_, is_inference_mode_;
  nb::object empty_, from_buffer_;
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  std::array<nb::object, core::kTypes.size()> dtypes_;
  std::array<nb::object, 2> devices_;  // the CPU, and the class that makes others
};

}  // namespace

void bind_torch_frontend(nb::module_& module) {
  nb::class_<TorchFrontend, Frontend>(module, "TorchFrontend")
      .def(nb::init<>())
      .def("are_ordinary", &TorchFrontend::are_ordinary, nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg());
}

}  // namespace plait::python
