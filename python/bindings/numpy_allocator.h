// Makes NumPy take an array's memory from the result cache, and give it back there. The array owns
// its data as any other does.
#pragma once

#include <cstdlib>

#include "result_cache.h"

namespace plait::python {

class NumpyAllocator {
 public:
  NumpyAllocator() {
    const nb::object version = nb::module_::import_("numpy").attr("__version__");
    const bool is_numpy_1 = version.attr("startswith")("1.").is(Py_True);
    const nb::object table = nb::module_::import_(is_numpy_1 ? "numpy.core._multiarray_umath"
                                                             : "numpy._core._multiarray_umath")
                                 .attr("_ARRAY_API");
    constexpr int kSetHandler = 304;  // PyDataMem_SetHandler's place in NumPy's C interface
    set_handler_ =
        static_cast<SetHandler*>(PyCapsule_GetPointer(table.ptr(), nullptr))[kSetHandler];
  }

  // Calls make() with this as the thread's allocator.
  nb::object use_for(const auto& make) const {
    const nb::object usual = nb::steal(set_handler_(capsule_.ptr()));
    if (!usual.is_valid()) throw nb::python_error();
    const auto restore = [&](PyObject* handler) { Py_XDECREF(set_handler_(handler)); };
    const std::unique_ptr<PyObject, decltype(restore)> restorer(usual.ptr(), restore);
    return make();
  }

 private:
  using SetHandler = PyObject* (*)(PyObject*);

  // NumPy's PyDataMem_Handler.
  struct Handler {
    char name[127];
    uint8_t version;
    void* state;
    void* (*allocate)(void* state, size_t bytes);
    void* (*allocate_zeros)(void* state, size_t count, size_t size);
    void* (*reallocate)(void* state, void* memory, size_t bytes);
    void (*release)(void* state, void* memory, size_t bytes);
  };

  static void* allocate(void* /*state*/, size_t bytes) {
    auto block = ResultCache::instance().take(static_cast<int64_t>(bytes), false,
                                              [](const auto&) { return true; });
    if (block.memory) return block.memory.release();
    return std::aligned_alloc(core::kCacheLine, (bytes / core::kCacheLine + 1) * core::kCacheLine);
  }

  static void release(void* /*state*/, void* memory, size_t bytes) noexcept {
    ResultCache::Block block = {
        static_cast<int64_t>(bytes), core::Buffer(static_cast<std::byte*>(memory)), {}};
    try {
      if (ResultCache::instance().wants(block.bytes))
        ResultCache::instance().keep(std::move(block));
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the block is freed instead
    }
  }

  static inline Handler handler_ = {
      "plait",
      1,
      nullptr,
      allocate,
      [](void*, size_t count, size_t size) { return std::calloc(count, size); },
      [](void*, void* memory, size_t bytes) { return std::realloc(memory, bytes); },
      release};

  SetHandler set_handler_;
  nb::capsule capsule_{&handler_, "mem_handler"};
};

}  // namespace plait::python
