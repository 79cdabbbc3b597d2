#include "ops/operands.h"

#include <span>
#include <tuple>

#include "core/overlap.h"
#include "cpu/backend.h"
#include "cpu/staging.h"
#include "cuda/backend.h"
#include "tuning/table.h"

namespace plait::ops {
namespace {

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

// A tensor whose type, device, sizes and strides are sound.
View view_of(const char* name, const plait_tensor* tensor, Dtypes allowed = kStorageTypes) {
  require_struct(name, tensor);
  require(tensor->panel_stride != PLAIT_PACKED, name, ".panel_stride is ", PLAIT_PACKED, ", so ",
          name, " is from prepare_linear, which makes only the weight of a linear");
  require_dtype(name, tensor->dtype, allowed);
  require(tensor->rank >= 0 && tensor->rank <= PLAIT_MAX_RANK, name, " has ", tensor->rank,
          " dimensions; the limit is ", PLAIT_MAX_RANK);
  View view{name,
            static_cast<std::byte*>(tensor->data),
            tensor->dtype,
            {tensor->shape, tensor->rank},
            {tensor->strides, tensor->rank},
            device_of(name, tensor->device, tensor->device_index),
            tensor->panel_stride};
  require_sound_extents(view);
  require(view.data != nullptr || view.count() == 0, name, " has shape ", view.shape,
          " but its data is null");
  for (int axis = 0; axis < view.rank() && view.panel_stride == 0; ++axis) {
    if (view.shape[axis] <= 1) view.strides[axis] = 0;  // frameworks leave anything there
  }
  if (view.device.kind == PLAIT_CUDA) cuda::require_usable(view);
  return view;
}

// The elements of a matrix in panels, as the plain array [row, panel, column].
View by_panel(const View& matrix) {
  require(matrix.rank() == 2 && matrix.strides[1] == 1 && matrix.device.kind == PLAIT_CPU &&
              matrix.shape[1] % PLAIT_PANEL_COLUMNS == 0 && matrix.is_aligned() &&
              core::is_storage_type(matrix.dtype),
          matrix.name, ".panel_stride is ", matrix.panel_stride, ", but it has shape ",
          matrix.shape, " and strides ", matrix.strides, "; expected a matrix from plait_prepare");
  const View panels = {
      matrix.name,
      matrix.data,
      matrix.dtype,
      {matrix.shape[0], matrix.shape[1] / PLAIT_PANEL_COLUMNS, PLAIT_PANEL_COLUMNS},
      {matrix.strides[0], matrix.panel_stride, 1}};
  require_sound_extents(panels);
  return panels;
}

void require_as(const View& view, const Expected& expected) {
  require(view.shape == expected.shape, view.name, " has shape ", view.shape, "; expected ",
          expected.shape, ", as ", expected.because.name, " has shape ", expected.because.shape);
  if (expected.dtype == PLAIT_NO_DTYPE || view.dtype == expected.dtype) return;
  core::fail(PLAIT_INVALID_TYPE, view.name, " has dtype ", core::name_of(view.dtype), "; expected ",
             core::name_of(expected.dtype));
}

core::Executor executor_of(const plait_executor* executor) {
  if (stand_in != nullptr) return stand_in->executor;
  if (executor == nullptr) return {};
  require_struct("executor", executor);
  require(executor->run != nullptr, "executor.run is missing");
  require(executor->threads >= 1 && executor->threads <= PLAIT_MAX_THREADS, "executor.threads is ",
          executor->threads, "; expected 1 to ", PLAIT_MAX_THREADS);
  return core::Executor(*executor);
}

plait_context fields_of(const plait_context* given) {
  if (given == nullptr) return {};
  require_struct("context", given);
  const plait_context& context = *given;
  require(context.blocks >= 0, "context.blocks is ", context.blocks, "; expected 0 or more");
  if (const plait_allocator* const allocator = context.allocator) {
    require_struct("allocator", allocator);
    require(allocator->allocate != nullptr, "allocator.allocate is missing");
    require(allocator->release != nullptr, "allocator.release is missing");
  }
  if (context.plan != nullptr) require_struct("plan", context.plan);
  if (context.results != nullptr) require_struct("results", context.results);
  return context;
}

}  // namespace

void require_dtype(const char* name, plait_dtype dtype, Dtypes allowed) {
  const core::TypeInfo* const type = core::find_type(dtype);
  if (type == nullptr) {
    core::fail(PLAIT_INVALID_TYPE, name, " has dtype ", dtype, "; expected a plait_dtype");
  }
  if (allowed.has(dtype)) return;
  std::string names;
  for (const core::TypeInfo& each : core::kAllTypes) {
    if (allowed.has(each.dtype)) names.append(names.empty() ? "" : ", ").append(each.full_name);
  }
  if (const size_t last = names.rfind(','); last != std::string::npos)
    names.replace(last, 1, " or");
  core::fail(PLAIT_INVALID_TYPE, name, " has dtype ", type->full_name, "; expected ", names);
}

core::Device device_of(const char* name, plait_device kind, int32_t index) {
  require(kind == PLAIT_CPU || kind == PLAIT_CUDA, name, " is on unknown device ", kind);
  if (kind == PLAIT_CPU) return {};
  static_cast<void>(cuda::machine().gpu(index, name, " is on device cuda:"));
  return {kind, index};
}

bool is_request(const plait_tensor* tensor) {
  return tensor != nullptr && tensor->struct_size == sizeof(plait_tensor) &&
         tensor->rank == PLAIT_TO_BE_MADE;
}

Operands::Operands(const plait_context* callers)
    : given(fields_of(callers)),
      context{
          executor_of(given.executor), given.stream, given.allocator, {.blocks = given.blocks}} {}

View Operands::add(const View& view, bool is_output, const View& in_place) {
  if (count_ == 0) {
    first_name_ = view.name;
    device_ = view.device;
  }
  require(view.device == device_, view.name, " is on device ", view.device, ", but ", first_name_,
          " is on ", device_);
  for (const std::optional<Operand>& earlier : std::span(operands_).first(count_)) {
    if (!earlier || (!is_output && !earlier->is_output)) continue;
    const View& other = earlier->view;
    const bool may_be_same = other.name == in_place.name;
    if (may_be_same && core::is_same_view(view, other)) continue;
    const auto [output, input] = is_output ? std::tie(view, other) : std::tie(other, view);
    require(!core::overlaps(view, other), output.name, " (at ", static_cast<void*>(output.data),
            ") overlaps ", input.name, " (at ", static_cast<void*>(input.data), ")",
            may_be_same ? " without being exactly the same view" : "");
  }
  operands_.at(count_++) = {view, is_output};
  return view;
}

View Operands::input(const char* name, const plait_tensor* tensor, Dtypes allowed) {
  const View view = view_of(name, tensor, allowed);
  if (view.panel_stride == 0) return add(view, false);
  const bool is_transposed = view.rank() == 2 && view.strides[1] != 1;
  const View matrix = is_transposed ? view.transposed() : view;
  const View panels = add(by_panel(matrix), false);
  std::byte* const memory =
      unpacked_.emplace_back(core::allocate(view.count() * core::size_of(view.dtype))).get();
  cpu::copy_array(panels, core::dense_view(memory, view.dtype, panels.shape), context.executor);
  View copy = core::dense_view(memory, view.dtype, matrix.shape);
  copy.name = name;
  return is_transposed ? copy.transposed() : copy;
}

View Operands::input(const char* name, const plait_tensor* tensor, const Expected& expected) {
  const View view = input(name, tensor);
  require_as(view, expected);
  return view;
}

View Operands::weights(const char* name, const plait_tensor* tensor, Dtypes allowed) {
  const View view = view_of(name, tensor, allowed);
  if (view.panel_stride == 0) return add(view, false);
  if (view.rank() != 2 || view.strides[1] != 1) return input(name, tensor, allowed);
  add(by_panel(view), false);
  return view;
}

View Operands::make(const char* name, const plait_tensor* request, const Expected& expected) const {
  require(expected.shape.size() <= PLAIT_MAX_RANK, name, " would have shape ", expected.shape,
          "; the limit is ", PLAIT_MAX_RANK, " dimensions");
  plait_tensor result =
      plait_dense(nullptr, expected.dtype, expected.shape.size(), expected.shape.begin());
  result.device = device_.kind;
  result.device_index = device_.index;
  require_sound_extents(
      {name, nullptr, result.dtype, expected.shape, {result.strides, result.rank}});
  result.data = given.results->make(given.results->state, request, &result);
  if (result.data == nullptr && expected.shape.product() > 0) throw std::bad_alloc();
  return view_of(name, &result);
}

View Operands::output(const char* name, const plait_tensor* tensor, const Expected& expected,
                      const View& in_place, Dtypes allowed) {
  if (is_request(tensor) && given.results != nullptr && given.results->make != nullptr)
    return make(name, tensor, expected);
  const View view = view_of(name, tensor, allowed);
  require(view.panel_stride == 0, name, ".panel_stride is ", view.panel_stride,
          ", but a result cannot be in panels");
  require_as(view, expected);
  require(!core::overlaps_itself(view), name, " has shape ", view.shape, " and strides ",
          view.strides, ", so its elements overlap each other");
  return add(view, true, in_place);
}

View Operands::gradient(const char* name, const plait_tensor* tensor, const View& of) {
  if (tensor == nullptr || (!of && is_request(tensor))) return {};
  require(static_cast<bool>(of), name, " was given, but there is no such input");
  return output(name, tensor, {of.shape, of, of.dtype});
}

void Operands::use_tuning(tuning::Op op, const View& streams) {
  tuning::consult(context, device_, [&] { return tuning::mhc_key(op, streams); });
}

bool Operands::proceed() const {
  const plait_results* const results = given.results;
  if (results != nullptr && results->checked != nullptr && results->checked(results->state) != 0)
    return false;
  if (stand_in != nullptr) stand_in->note_work(true);
  return true;
}

Operands::~Operands() {
  if (stand_in != nullptr) stand_in->note_work(false);
}

const Backend& Operands::backend() const {
  return device_.kind == PLAIT_CUDA ? cuda::backend() : cpu::kBackend;
}

}  // namespace plait::ops
