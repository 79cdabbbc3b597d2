#include "ops/arguments.h"

#include <cstddef>
#include <cstring>

#include "core/overlap.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "tuning/table.h"

namespace plait::ops {
namespace {

using core::require;
using core::View;

// More than any address space holds, and small enough that no sum or product of ours overflows.
constexpr int64_t kMaxElements = int64_t{1} << 48;

void require_sound_extents(const View& view) {
  int64_t count = 1;
  int64_t reach = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t extent = view.shape[axis];
    const int64_t stride = view.strides[axis];
    require(extent >= 0, view.name, " has shape ", view.shape, "; a size cannot be negative");
    if (extent <= 1) continue;
    require(!__builtin_mul_overflow(count, extent, &count) && count <= kMaxElements, view.name,
            " has shape ", view.shape, ", which overflows the limit of 2^48 elements");
    int64_t step = 0;
    const bool fits = !__builtin_mul_overflow(stride, extent - 1, &step) && step >= -kMaxElements &&
                      step <= kMaxElements;
    reach += fits ? std::abs(step) : 0;
    require(fits && reach <= kMaxElements, view.name, " has shape ", view.shape, " and strides ",
            view.strides, ", which overflow the limit of 2^48 elements");
  }
}

void require_disjoint(Views outputs, Views inputs, const View* in_place) {
  const auto require_apart = [](const View& output, const View& other, const char* advice) {
    require(!output || !other || !core::overlaps(output, other), output.name, " (at ",
            static_cast<void*>(output.data), ") overlaps ", other.name, " (at ",
            static_cast<void*>(other.data), ")", advice);
  };
  for (const View* const* output = outputs.begin(); output != outputs.end(); ++output) {
    for (const View* input : inputs) {
      if (output != outputs.begin() || input != in_place) {
        require_apart(**output, *input, "");
      } else if (!core::is_same_view(**output, *input)) {
        require_apart(**output, *input, " without being exactly the same view");
      }
    }
    for (const View* const* other = outputs.begin(); other != output; ++other) {
      require_apart(**output, **other, "");
    }
  }
}

core::Executor executor_of(const plait_executor* executor) {
  if (executor == nullptr) return {};
  require_struct("executor", executor);
  require(executor->run != nullptr, "executor.run is missing");
  require(executor->threads >= 1 && executor->threads <= PLAIT_MAX_THREADS, "executor.threads is ",
          executor->threads, "; expected 1 to ", PLAIT_MAX_THREADS);
  return core::Executor(*executor);
}

}  // namespace

void require_dtype(const char* name, plait_dtype dtype) {
  if (dtype == PLAIT_FP32 || dtype == PLAIT_FP16 || dtype == PLAIT_BF16) return;
  core::fail(PLAIT_INVALID_TYPE, name, " has dtype ", dtype,
             "; expected PLAIT_FP32, PLAIT_FP16 or PLAIT_BF16");
}

core::Device device_of(const char* name, plait_device kind, int32_t index) {
  require(kind == PLAIT_CPU || kind == PLAIT_CUDA, name, " is on unknown device ", kind);
  if (kind == PLAIT_CPU) return {};
  static_cast<void>(cuda::machine().gpu(index, name, " is on device cuda:"));
  return {kind, index};
}

View view_of(const char* name, const plait_tensor* tensor) {
  require_struct(name, tensor);
  require_dtype(name, tensor->dtype);
  require(tensor->rank >= 0 && tensor->rank <= PLAIT_MAX_RANK, name, " has ", tensor->rank,
          " dimensions; the limit is ", PLAIT_MAX_RANK);
  View view{name,
            static_cast<std::byte*>(tensor->data),
            tensor->dtype,
            {tensor->shape, tensor->rank},
            {tensor->strides, tensor->rank},
            device_of(name, tensor->device, tensor->device_index)};
  require_sound_extents(view);
  require(view.data != nullptr || view.count() == 0, name, " has shape ", view.shape,
          " but its data is null");
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] <= 1) view.strides[axis] = 0;  // frameworks leave anything there
  }
  if (view.device.kind == PLAIT_CUDA) cuda::require_usable(view);
  return view;
}

View view_of(const char* name, const plait_tensor* tensor, const core::Shape& shape,
             const View& because) {
  View view = view_of(name, tensor);
  require(view.shape == shape, name, " has shape ", view.shape, "; expected ", shape, ", as ",
          because.name, " has shape ", because.shape);
  return view;
}

View incoming_of(const char* name, const plait_tensor* tensor, const core::Shape& shape,
                 plait_dtype dtype, const View& because) {
  View view = view_of(name, tensor, shape, because);
  if (view.dtype != dtype) {
    core::fail(PLAIT_INVALID_TYPE, name, " has dtype ", core::name_of(view.dtype), "; expected ",
               core::name_of(dtype));
  }
  return view;
}

View output_of(const char* name, const plait_tensor* tensor, const core::Shape& shape,
               plait_dtype dtype, const View& because) {
  View view = incoming_of(name, tensor, shape, dtype, because);
  require(!core::overlaps_itself(view), name, " has shape ", view.shape, " and strides ",
          view.strides, ", so its elements overlap each other");
  return view;
}

View gradient_of(const char* name, const plait_tensor* tensor, const View& input) {
  if (tensor == nullptr) return {};
  require(static_cast<bool>(input), name, " was given, but there is no such input");
  return output_of(name, tensor, input.shape, input.dtype, input);
}

const core::Backend& backend_for(Views outputs, Views inputs, const View* in_place) {
  const View* first = nullptr;
  for (const Views& views : {inputs, outputs}) {
    for (const View* view : views) {
      if (!*view) continue;
      if (first == nullptr) first = view;
      require(view->device == first->device, view->name, " is on device ", view->device, ", but ",
              first->name, " is on ", first->device);
    }
  }
  require_disjoint(outputs, inputs, in_place);
  return first != nullptr && first->device.kind == PLAIT_CUDA ? cuda::backend() : cpu::kBackend;
}

plait_context fields_of(const plait_context* given) {
  plait_context context{};
  if (given == nullptr) return context;
  require_struct("context", given, offsetof(plait_context, stream));
  std::memcpy(&context, given, std::min(given->struct_size, sizeof context));
  return context;
}

core::Context context_of(const plait_context* given) {
  const plait_context context = fields_of(given);
  require(context.blocks >= 0, "context.blocks is ", context.blocks, "; expected 0 or more");
  if (const plait_allocator* const allocator = context.allocator) {
    require_struct("allocator", allocator);
    require(allocator->allocate != nullptr, "allocator.allocate is missing");
    require(allocator->release != nullptr, "allocator.release is missing");
  }
  return {
      executor_of(context.executor), context.stream, context.allocator, {.blocks = context.blocks}};
}

core::Context context_of(const plait_context* given, tuning::Op op, const View& streams) {
  core::Context context = context_of(given);
  tuning::consult(context, streams.device, [&] { return tuning::mhc_key(op, streams); });
  return context;
}

}  // namespace plait::ops
