// `matmul`: finds how b lies in memory, and hands the product on.
#include <vector>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/product.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::View;

// The kernels read b [K, N] where it lies if one of its two axes is adjacent.
std::optional<WeightMatrix> matrix_of(const View& b, int64_t slices) {
  const int64_t size = core::size_of(b.dtype);
  WeightMatrix matrix = {
      b.data, core::format_of(b.dtype), WeightLayout::kAlongK, b.shape[1], b.shape[0], 0, 0, 0, {},
      0,      runs_of(b.shape[0])};
  matrix.slices *= static_cast<int>(slices);
  if (b.count() == 0) return matrix;
  if (!b.is_aligned()) return std::nullopt;
  if (b.panel_stride == 0 && b.flat_stride(0, 1) == 1) {
    matrix.line_stride = b.strides[1] * size;
    matrix.run_stride = kRun * size;
    matrix.group_stride = kGroupColumns * matrix.line_stride;
  } else if (b.flat_stride(1, 2) == 1) {
    matrix.layout = WeightLayout::kAlongN;
    matrix.line_stride = b.strides[0] * size;
    matrix.run_stride = kRun * matrix.line_stride;
    matrix.group_stride = (b.panel_stride != 0 ? b.panel_stride : kGroupColumns) * size;
  } else {
    return std::nullopt;
  }
  return matrix;
}

void multiply_columns(const core::MatmulCall& call, Range columns, const View& b,
                      const core::Context& context) {
  if (const std::optional<WeightMatrix> matrix = matrix_of(b, call.slices);
      matrix && length(columns) > 0)
    multiply_views(call.a, *matrix, call.bias.part(columns), call.out.part(columns), context);
}

// A product with one column would leave all lanes but one idle. Its transpose has the same bits.
std::optional<core::MatmulCall> as_one_row(const core::MatmulCall& call) {
  const int axes = call.a.rank() - 1;
  const int64_t rows = call.out.count();
  if (call.b.shape[1] != 1 || rows == 1 || call.bias) return std::nullopt;
  const auto a_stride = call.a.flat_stride(0, axes);
  const auto out_stride = call.out.flat_stride(0, axes);
  if (!a_stride || !out_stride) return std::nullopt;
  core::MatmulCall turned = call;
  turned.a = call.b.transposed();
  turned.b = {call.a.name,
              call.a.data,
              call.a.dtype,
              {call.b.shape[0], rows},
              {call.a.strides[-1], *a_stride}};
  turned.out = {call.out.name, call.out.data, call.out.dtype, {1, rows}, {0, *out_stride}};
  return turned;
}

void multiply_whole(const core::MatmulCall& given, const core::Context& context) {
  if (given.b.panel_stride != 0) {
    // A collective's tile may start inside a panel. The rest of that panel then goes by itself.
    const int64_t columns = given.b.shape[1];
    const int64_t head = core::min((kGroupColumns - given.b.panel_offset) % kGroupColumns, columns);
    for (const Range some : {Range{0, head}, Range{head, columns}})
      multiply_columns(given, some, given.b.part(some), context);
    return;
  }
  const std::optional<core::MatmulCall> turned = as_one_row(given);
  const core::MatmulCall& call = turned ? *turned : given;
  if (const std::optional<WeightMatrix> b = matrix_of(call.b, call.slices))
    return multiply_views(call.a, *b, call.bias, call.out, context);
  // Any other b is copied, a few blocks' columns at a time.
  const int64_t depth = call.b.shape[0];
  const int64_t width = core::min(kBlockColumns * context.executor.threads(), call.b.shape[1]);
  core::Workspace workspace;
  std::byte* const memory = workspace.bytes(width * depth * core::size_of(call.b.dtype));
  for (int64_t first = 0; first < call.b.shape[1]; first += width) {
    const Range columns = core::up_to(first, width, call.b.shape[1]);
    const View copy = core::dense_view(memory, call.b.dtype, {length(columns), depth});
    copy_array(call.b.part(columns).transposed(), copy, context.executor);
    multiply_columns(call, columns, copy.transposed(), context);
  }
}

// Each slice is a product of its own, and they are added as ranks are. `a` and `out` are matrices.
void multiply_slices(const core::MatmulCall& call, const core::Context& context) {
  const int64_t depth = call.b.shape[0] / call.slices;
  const auto [rows, columns] = std::pair(call.out.shape[0], call.out.shape[1]);
  core::Workspace workspace;
  std::vector<View> sums;
  for (int64_t slice = 0; slice < call.slices; ++slice) {
    sums.push_back(slice == 0 ? call.out
                              : core::dense_view(workspace.floats(rows * columns), PLAIT_FP32,
                                                 call.out.shape));
    View b = call.b;
    b.shape[0] = depth;
    b.data += slice * depth * b.strides[0] * core::size_of(b.dtype);
    multiply_whole({call.a.part({slice * depth, (slice + 1) * depth}), b, {}, sums.back()},
                   context);
  }
  for_each_rectangle(rows, columns, kBlockColumns, call.slices * bytes_of(call.out), 0, context,
                     [&](Range some_rows, Range some_columns, float* /*workspace*/) {
                       for (int64_t row = some_rows.begin; row < some_rows.end; ++row) {
                         std::array<const std::byte*, core::kMostSlices> terms{};
                         for (int64_t slice = 0; slice < call.slices; ++slice)
                           terms[slice] = sums[slice].locate(row, 1);
                         kernels().sum_ranks({terms.data(), static_cast<int>(call.slices),
                                              PLAIT_FP32, call.out.locate(row, 1), PLAIT_FP32},
                                             some_columns, nullptr);
                       }
                     });
}

}  // namespace

void matmul(const core::MatmulCall& call, const core::Context& context) {
  if (call.out.count() == 0) return;
  // Slices of whole quads only make the tree of sums deeper.
  const bool is_one_tree =
      call.slices == 1 || (call.slices * kSlices <= kMostTreeSlices &&
                           call.b.shape[0] % (call.slices * kQuadRuns * kRun) == 0);
  is_one_tree ? multiply_whole(call, context) : multiply_slices(call, context);
}

}  // namespace plait::cpu
