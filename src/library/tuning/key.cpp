#include "tuning/key.h"

#include <algorithm>
#include <optional>

namespace plait::tuning {
namespace {

using core::View;

bool is_aligned(const View& view) { return reinterpret_cast<uintptr_t>(view.data) % 16 == 0; }

// Nothing if neither its rows nor its columns are adjacent.
std::optional<bool> is_transposed(const View& matrix) {
  const int axes = matrix.rank() - 1;
  const std::optional<int64_t> row_stride = matrix.flat_stride(0, axes);
  if (row_stride && matrix.flat_stride(axes, axes + 1) == 1) return false;
  return row_stride == 1 ? std::optional(true) : std::nullopt;
}

}  // namespace

Key product_key(Op op, const View& a, const View& b, int ranks, int hosts) {
  const std::optional<bool> left = is_transposed(a);
  const std::optional<bool> right = is_transposed(b);
  const Layout layout =
      left && right ? static_cast<Layout>(2 * int{*left} + int{*right}) : Layout::kStrided;
  return {{op, a.dtype, layout, is_aligned(a) && is_aligned(b), 0, ranks, hosts},
          {a.shape.first(a.rank() - 1).product(), b.shape[0], b.shape[1]}};
}

// A grouped product's M is each expert's rows, as if they were spread evenly.
Key linear_key(const core::LinearCall& call) {
  const Op op = linear_op(call.weight.format, static_cast<bool>(call.experts));
  const View& codes = call.weight.codes;
  const int64_t rows = call.out.shape.first(call.out.rank() - 1).product();
  return {{op, call.x.dtype, Layout::kDense, is_aligned(call.x) && is_aligned(codes)},
          {core::divide_up(rows, std::max<int64_t>(codes.shape[0], 1)), call.weight.depth,
           codes.shape[1]}};
}

Key mhc_key(Op op, const View& streams) {
  const bool is_dense = streams.flat_stride(0, streams.rank()) == 1;
  return {
      {op, streams.dtype, is_dense ? Layout::kDense : Layout::kStrided, is_aligned(streams)},
      {streams.shape.first(streams.rank() - 2).product(), streams.shape[-2], streams.shape[-1]}};
}

}  // namespace plait::tuning
