// The gradients of `linear` are matmuls. A quantised weight is widened for them a slab at a time.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/expert_rows.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::View;

// A temporary matrix, whose memory no thread keeps.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns, plait_dtype dtype)
      : memory_(core::allocate(rows * columns * core::size_of(dtype))),
        view_(core::dense_view(memory_.get(), dtype, {rows, columns})) {}

  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] float* row(int64_t index) const {
    return reinterpret_cast<float*>(view_.locate(index, 1));
  }

 private:
  core::Buffer memory_;
  View view_;
};

template <class RowOf>
Matrix gather(const View& from, int64_t count, const RowOf& row_of, plait_dtype dtype,
              const core::Context& context) {
  Matrix rows(count, from.shape[-1], dtype);
  if (rows.view().count() == 0) return rows;
  for_each_share(count, 1, bytes_of(rows.view()), 0, context, [&](Range share, float*) {
    for (int64_t r = share.begin; r < share.end; ++r) {
      kernels().copy_row({from.locate(row_of(r), from.rank() - 1), from.dtype, from.strides[-1]},
                         {rows.view().locate(r, 1), dtype, 1}, from.shape[-1]);
    }
  });
  return rows;
}

// Columns `k` of one expert's weight, times its scales.
Matrix widened(const core::Weight& weight, const ExpertWeights& stored, int64_t expert, Range k,
               plait_dtype dtype, const core::Context& context) {
  const int64_t rows = weight.codes.shape[1];
  Matrix slab(rows, length(k), dtype);
  if (!weight.scales && weight.packed == nullptr) {
    copy_array(weight.codes.item(expert).part(k), slab.view(), context.executor);
  } else if (rows > 0) {
    const ProductKernels& kernel = level_for_products(PLAIT_FP32).products;
    const WeightMatrix matrix = stored.of(expert);
    const Rows to = {slab.view().data, dtype, length(k)};
    for_each_share(rows, kGroupColumns, bytes_of(slab.view()), kernel.workspace_floats(matrix, 1),
                   context, [&](Range share, float* workspace) {
                     for (int64_t row = share.begin; row < share.end; row += kGroupColumns)
                       kernel.widen(matrix, row, {k.begin / kRun, runs_of(k.end)}, to, workspace);
                   });
  }
  return slab;
}

// The narrowest type that holds both the gradient and the weights exactly.
plait_dtype common_type(const core::Weight& weight, plait_dtype gradient) {
  const bool is_bf16 = weight.scales && weight.scales.dtype != PLAIT_FP32;
  return gradient == (is_bf16 ? PLAIT_BF16 : weight.codes.dtype) ? gradient : PLAIT_FP32;
}

// A row of x that several experts use gets the sum of their gradients, in the experts' order.
void find_grad_x(const core::LinearGradCall& call, const ExpertRows& dealt,
                 const core::Context& context) {
  const core::Weight& weight = call.forward.weight;
  const ExpertWeights stored(weight, context.executor);
  const plait_dtype dtype = common_type(weight, call.grad_out.dtype);
  const Matrix total(call.grad_x.count() / weight.depth, weight.depth, PLAIT_FP32);
  std::fill_n(total.row(0), call.grad_x.count(), 0.0F);
  const int64_t width = kBlockColumns * core::min(context.executor.threads(), 8);
  for (int64_t expert = 0; expert < dealt.experts(); ++expert) {
    const std::span<const int64_t> rows = dealt.of(expert);
    const Matrix incoming =
        gather(call.grad_out, std::ssize(rows), [&](int64_t r) { return rows[r]; }, dtype, context);
    for (int64_t first = 0; first < weight.depth && !rows.empty(); first += width) {
      const Range k = core::up_to(first, width, weight.depth);
      const Matrix product(std::ssize(rows), length(k), PLAIT_FP32);
      if (weight.codes.dtype == dtype && weight.packed == nullptr) {
        matmul({incoming.view(), weight.codes.item(expert).part(k), {}, product.view()}, context);
      } else {
        matmul({incoming.view(),
                widened(weight, stored, expert, k, dtype, context).view(),
                {},
                product.view()},
               context);
      }
      for (int64_t r = 0; r < std::ssize(rows); ++r) {
        float* const sum = total.row(dealt.source_of(rows[r])) + first;
        std::transform(sum, sum + length(k), product.row(r), sum, std::plus{});
      }
    }
  }
  copy_array(core::dense_view(total.row(0), PLAIT_FP32, call.grad_x.shape), call.grad_x,
             context.executor);
}

}  // namespace

void linear_backward(const core::LinearGradCall& call, const core::Context& context) {
  const View& x = call.forward.x;
  if (bytes_of(call.grad_x) + bytes_of(call.grad_weight) + bytes_of(call.grad_bias) == 0) return;
  const ExpertRows dealt(call.forward,
                         {0, call.grad_out.shape.first(call.grad_out.rank() - 1).product()});
  if (bytes_of(call.grad_x) > 0) find_grad_x(call, dealt, context);
  const plait_dtype dtype = x.dtype == call.grad_out.dtype ? x.dtype : PLAIT_FP32;
  for (int64_t expert = 0; expert < dealt.experts() && (call.grad_weight || call.grad_bias);
       ++expert) {
    const std::span<const int64_t> rows = dealt.of(expert);
    const int64_t count = std::ssize(rows);
    const Matrix incoming =
        gather(call.grad_out, count, [&](int64_t r) { return rows[r]; }, dtype, context);
    if (call.grad_weight) {
      const Matrix sources =
          gather(x, count, [&](int64_t r) { return dealt.source_of(rows[r]); }, dtype, context);
      matmul({incoming.view().transposed(), sources.view(), {}, call.grad_weight.item(expert)},
             context);
    }
    if (call.grad_bias) {
      float one = 1;
      const View repeated = {nullptr, reinterpret_cast<std::byte*>(&one), PLAIT_FP32, {count}, {0}};
      const Matrix ones = gather(repeated, 1, [](int64_t /*r*/) { return 0; }, dtype, context);
      matmul({ones.view().item(0), incoming.view(), {}, call.grad_bias.item(expert)}, context);
    }
  }
}

}  // namespace plait::cpu
