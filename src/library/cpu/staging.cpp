#include "cpu/staging.h"

#include <algorithm>
#include <span>

#include "cpu/dispatch.h"
#include "cpu/plan.h"

namespace plait::cpu {

using core::size_of;
using core::View;

void copy_array(const View& from, const View& to, const core::Executor& executor) {
  if (from.count() == 0) return;
  const int row_axes = from.rank() - 1;
  const int64_t rows = from.shape.first(row_axes).product();
  const auto copy_row = kernels().copy_row;
  const int64_t workers = workers_for(from.count() * 8, executor);
  executor.for_each(core::min(rows, workers), workers, [&](int64_t task, int64_t /*worker*/) {
    const Range share = core::share_of(rows, core::min(rows, workers), task);
    for (int64_t row = share.begin; row < share.end; ++row) {
      copy_row({from.locate(row, row_axes), from.dtype, from.strides[-1]},
               {to.locate(row, row_axes), to.dtype, to.strides[-1]}, from.shape[-1]);
    }
  });
}

void store_totals(const std::vector<double>& totals, const View& to,
                  const core::Executor& executor) {
  if (!to) return;
  std::vector<float> rounded(totals.begin(), totals.end());
  copy_array(core::dense_view(rounded.data(), PLAIT_FP32, to.shape), to, executor);
}

AdjacentRows::AdjacentRows(const View& given, const core::Executor& executor, bool is_input)
    : view(given) {
  if (!given || given.count() == 0) return;
  if (given.is_aligned() && (given.shape[-1] == 1 || given.strides[-1] == 1)) return;
  copy_ = core::allocate(given.count() * size_of(given.dtype));
  view = core::dense_view(copy_.get(), given.dtype, given.shape);
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = 0;  // so that it still broadcasts
  }
  if (is_input) copy_array(given, view, executor);
}

Staging::Staging(const View& like, int token_axes, const core::Executor& executor)
    : token_axes_(token_axes),
      tokens_(like.shape.first(token_axes).product()),
      executor_(executor) {}

const float* as_fp32(const View& view, core::Workspace& workspace, const core::Executor& executor) {
  if (!view) return nullptr;
  if (view.dtype == PLAIT_FP32 && view.is_aligned() && view.flat_stride(0, 1) == 1) {
    return reinterpret_cast<const float*>(view.data);
  }
  float* const copy = workspace.floats(view.count());
  copy_array(view, core::dense_view(copy, PLAIT_FP32, view.shape), executor);
  return copy;
}

bool Staging::has_usable_rows(const View& view, plait_dtype dtype) {
  return dtype == view.dtype && view.is_aligned() &&
         view.flat_stride(view.rank() - 1, view.rank()) == 1;
}

Rows Staging::rows_of(const View& view, int64_t token_stride) const {
  return {view.data, view.dtype, token_stride,
          view.rank() == token_axes_ + 2 ? view.strides[-2] : 0};
}

int64_t Staging::unbuffer_runs() {
  if (token_axes_ < 2) return 0;
  const auto operands = std::span(operands_).first(count_);
  const int64_t run = operands[0].view->shape[token_axes_ - 1];
  const auto is_usable = [](const Operand& operand) {
    return has_usable_rows(*operand.view, operand.rows->dtype);
  };
  if (run * buffered_bytes_ < kBytesPerWorker * executor_.threads() ||
      !std::ranges::all_of(operands, is_usable))
    return 0;
  for (Operand& operand : operands) {
    *operand.rows = rows_of(*operand.view, operand.view->strides[token_axes_ - 1]);
    operand.is_buffered = false;
  }
  buffered_bytes_ = 0;
  return run;
}

void Staging::add(Rows& rows, const View& view, plait_dtype dtype, bool is_output) {
  if (!view || tokens_ == 0) return;
  const auto token_stride = view.flat_stride(0, token_axes_);
  if (token_stride && has_usable_rows(view, dtype)) {
    rows = rows_of(view, *token_stride);
    operands_.at(count_++) = {&rows, &view, is_output, false};
    return;
  }
  const int64_t elements = view.shape.from(token_axes_).product();
  const Operand operand = {&rows, &view, is_output, true};
  rows = {nullptr, dtype, elements, view.shape[-1]};
  if (!is_output && (token_stride == 0 || tokens_ == 1)) {  // one copy serves every token
    rows.data = workspace_.bytes(elements * size_of(dtype));
    rows.token_stride = 0;
    transfer_token(operand, 0, 0);
    return;
  }
  operands_.at(count_++) = operand;
  buffered_bytes_ += elements * size_of(dtype);
}

int64_t Staging::make_buffers(int64_t slab) {
  if (buffered_bytes_ == 0) return slab > 0 ? slab : tokens_;
  if (const int64_t run = slab == 0 ? unbuffer_runs() : 0) return run;
  const int64_t budget = (int64_t{2} << 20) * executor_.threads();
  slab = std::clamp<int64_t>(slab > 0 ? slab : budget / buffered_bytes_, 1, tokens_);
  for (const Operand& operand : std::span(operands_).first(count_)) {
    Rows& rows = *operand.rows;
    if (operand.is_buffered) {
      rows.data = workspace_.bytes(slab * rows.token_stride * size_of(rows.dtype));
    }
  }
  return slab;
}

void Staging::enter(Range tokens) {
  if (tokens.begin == 0 && buffered_bytes_ == 0) return;
  for (const Operand& operand : std::span(operands_).first(count_)) {
    if (!operand.is_buffered) operand.rows->data = operand.view->locate(tokens.begin, token_axes_);
  }
  transfer(tokens, false);
}

void Staging::transfer(Range tokens, bool outputs) const {
  if (buffered_bytes_ == 0) return;
  const int64_t workers =
      core::min(workers_for(2 * length(tokens) * buffered_bytes_, executor_), length(tokens));
  executor_.for_each(workers, workers, [&](int64_t task, int64_t /*worker*/) {
    const Range slots = core::share_of(length(tokens), workers, task);
    for (const Operand& operand : std::span(operands_).first(count_)) {
      if (!operand.is_buffered || operand.is_output != outputs) continue;
      for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
        transfer_token(operand, tokens.begin + slot, slot);
      }
    }
  });
}

void Staging::transfer_token(const Operand& operand, int64_t token, int64_t slot) const {
  const View& view = *operand.view;
  const Rows& rows = *operand.rows;
  const int64_t width = view.shape[-1];
  const int64_t streams = view.rank() == token_axes_ + 2 ? view.shape[-2] : 1;
  const auto copy_row = kernels().copy_row;
  for (int64_t stream = 0; stream < streams; ++stream) {
    const Strided theirs = {view.locate(token * streams + stream, view.rank() - 1), view.dtype,
                            view.strides[-1]};
    const Strided ours = {rows.data + (slot * streams + stream) * width * size_of(rows.dtype),
                          rows.dtype, 1};
    operand.is_output ? copy_row(ours, theirs, width) : copy_row(theirs, ours, width);
  }
}

}  // namespace plait::cpu
