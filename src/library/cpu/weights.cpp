// The layouts in which the kernels like a weight matrix.
#include "cpu/backend.h"
#include "cpu/product_job.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::View;

// From here on, arithmetic bounds a call, and converting in the inner loop costs more than a copy.
constexpr int64_t kTokensWorthACopy = 96;

// Rows start on cache lines, and long ones an odd number of lines apart. Real rows are a power of
// two long, and would otherwise all compete for the same cache sets.
int64_t padded_row(const View& weights, plait_dtype dtype) {
  const int64_t line = core::kCacheLine / core::size_of(dtype);
  const int64_t lines = core::divide_up(weights.shape[1], line);
  return (lines > 2 ? lines | 1 : lines) * line;
}

int64_t padded_bytes(const View& weights, plait_dtype dtype) {
  return weights.shape[0] * padded_row(weights, dtype) * core::size_of(dtype);
}

View copy_padded(const View& weights, plait_dtype dtype, std::byte* memory,
                 const core::Executor& executor) {
  const View copy = core::dense_view(memory, dtype, weights.shape, padded_row(weights, dtype));
  copy_array(weights, copy, executor);
  return copy;
}

}  // namespace

View weights_for(const View& weights, int64_t tokens, core::Workspace& workspace,
                 const core::Executor& executor) {
  const bool is_usable = weights.is_aligned() && weights.flat_stride(1, 2) == 1;
  const bool is_best = weights.dtype == PLAIT_FP32 &&
                       reinterpret_cast<uintptr_t>(weights.data) % core::kCacheLine == 0 &&
                       weights.strides[0] % (core::kCacheLine / 4) == 0;
  if (is_usable && (is_best || tokens < kTokensWorthACopy)) return weights;
  return copy_padded(weights, PLAIT_FP32, workspace.bytes(padded_bytes(weights, PLAIT_FP32)),
                     executor);
}

// The type stays, because decoding is bound by the bytes of the weights. A matrix that could be an
// fn keeps its rows, which the projection reads. A taller one is a GEMM's b, and is packed.
core::Prepared prepare(const View& weights, const core::Context& context) {
  constexpr int64_t kMostRowsOfFn = PLAIT_MAX_STREAMS * (PLAIT_MAX_STREAMS + 2);
  const auto [rows, columns] = std::pair(weights.shape[0], weights.shape[1]);
  if (rows <= kMostRowsOfFn || columns == 0 || columns % kGroupColumns != 0) {
    core::Buffer memory = core::allocate(padded_bytes(weights, weights.dtype));
    const View copy = copy_padded(weights, weights.dtype, memory.get(), context.executor);
    return {std::move(memory), copy};
  }
  core::Buffer memory = core::allocate(weights.count() * core::size_of(weights.dtype));
  View by_panel = weights;
  by_panel.shape = {columns / kGroupColumns, rows, kGroupColumns};
  by_panel.strides = {kGroupColumns * weights.strides[1], weights.strides[0], weights.strides[1]};
  copy_array(by_panel, core::dense_view(memory.get(), weights.dtype, by_panel.shape),
             context.executor);
  View packed = core::dense_view(memory.get(), weights.dtype, weights.shape, kGroupColumns);
  packed.panel_stride = rows * kGroupColumns;
  return {std::move(memory), packed};
}

}  // namespace plait::cpu
