#include "cuda/staging.h"

#include "cuda/kernels/copy.h"

namespace plait::cuda {

using core::View;

namespace {

// Returns false, having changed nothing, unless both sides are made of aligned runs of 16 bytes.
bool widen_to_16_bytes(CopyJob& job, int64_t size) {
  CopyJob::Axis& run = job.axes[0];
  uint64_t offsets = reinterpret_cast<uintptr_t>(job.from) | reinterpret_cast<uintptr_t>(job.to) |
                     run.extent * size;
  for (int k = 1; k < job.rank; ++k) offsets |= job.axes[k].from_step | job.axes[k].to_step;
  if (run.from_step != size || run.to_step != size || offsets % 16 != 0) return false;
  run = {run.extent * size / 16, 16, 16};
  job.count = job.count * size / 16;
  return true;
}

}  // namespace

void copy_array(const View& from, const View& to, const Queue& queue) {
  const int64_t size = core::size_of(from.dtype);
  CopyJob job = {from.data, to.data, from.count()};
  // From the last axis, merging those that follow on from each other.
  const auto add_axis = [&](int64_t extent, int64_t from_step, int64_t to_step) {
    CopyJob::Axis* const last = job.rank > 0 ? &job.axes[job.rank - 1] : nullptr;
    if (last != nullptr && from_step == last->from_step * last->extent &&
        to_step == last->to_step * last->extent) {
      last->extent *= extent;
    } else if (extent > 1) {
      job.axes[job.rank++] = {extent, from_step, to_step};
    }
  };
  const bool is_aligned = from.is_aligned() && to.is_aligned();
  if (!is_aligned) {
    add_axis(size, 1, 1);
    job.count *= size;
  }
  for (int axis = from.rank() - 1; axis >= 0; --axis) {
    add_axis(from.shape[axis], from.strides[axis] * size, to.strides[axis] * size);
  }
  if (widen_to_16_bytes(job, is_aligned ? size : 1))
    return queue.launch(copy_kernel<uint4>, grid_for(job.count), job);
  queue.launch(!is_aligned ? copy_kernel<uint8_t>
               : size == 2 ? copy_kernel<uint16_t>
                           : copy_kernel<uint32_t>,
               grid_for(job.count), job);
}

bool has_aligned_rows(const View& view) {
  const auto is_aligned = [&](int64_t stride) {
    return stride * core::size_of(view.dtype) % 16 == 0;
  };
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         view.flat_stride(view.rank() - 1, view.rank()) == 1 &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, is_aligned);
}

Extent extent_of(const View& streams) {
  return {streams.shape.first(streams.rank() - 2).product(), streams.shape[-2],
          core::round_up(streams.shape[-1], kPack), streams.shape[-1]};
}

Rows Staging::rows(const View& view, bool is_output) {
  if (!view) return {};
  const bool is_usable = has_aligned_rows(view) && view.shape[-1] % kPack == 0 &&
                         view.flat_stride(0, token_axes_).has_value();
  return as_rows(is_usable ? view : stage(view, is_output));
}

Rows Staging::as_rows(const View& view) const {
  return {view.data, view.dtype, view.flat_stride(0, token_axes_).value_or(0),
          view.rank() == token_axes_ + 2 ? view.strides[-2] : 0};
}

Numbers Staging::numbers(const View& given, bool is_output) {
  if (!given) return {};
  const bool is_usable = given.is_aligned() && given.flat_stride(0, token_axes_).has_value();
  const View view = is_usable ? given : stage(given, is_output);
  return {view.data, view.dtype, view.flat_stride(0, token_axes_).value_or(0),
          view.strides[token_axes_], view.rank() == token_axes_ + 2 ? view.strides[-1] : 0};
}

View Staging::stage(const View& view, bool is_output) {
  const int64_t row = core::round_up(view.shape[-1], kPack);
  const int64_t bytes =
      view.shape.first(view.rank() - 1).product() * row * core::size_of(view.dtype);
  const bool is_padded = !is_output && row != view.shape[-1];
  const View copy = core::dense_view(is_padded ? queue_.zeros(bytes) : queue_.bytes(bytes),
                                     view.dtype, view.shape, row);
  if (is_output) {
    outputs_.emplace_back(copy, view);
  } else {
    copy_array(view, copy, queue_);
  }
  return copy;
}

void Staging::finish() const {
  for (const auto& [from, to] : outputs_) copy_array(from, to, queue_);
}

}  // namespace plait::cuda
