#include "comm/partial_product.h"

#include "comm/slices.h"
#include "cpu/backend.h"

namespace plait::comm {
namespace {

core::Weight some_rows(core::Weight weight, core::Range rows) {
  const auto skip = [](core::View& view, int64_t count, int64_t kept) {
    if (view.count() > 0) view.data += count * view.strides[1] * core::size_of(view.dtype);
    view.shape[1] = kept;
  };
  skip(weight.codes, rows.begin, length(rows));
  const int64_t top = rows.begin / weight.block_rows;
  if (weight.scales) skip(weight.scales, top, core::divide_up(rows.end, weight.block_rows) - top);
  weight.first_row = rows.begin;
  return weight;
}

}  // namespace

void partial_product(const Call& call, const core::View& a, core::Range columns, std::byte* to,
                     Group& group, const core::Context& context) {
  const core::View out = core::dense_view(to, PLAIT_FP32, {a.shape[0], length(columns)});
  for_each_slice(group, a.shape[0], a.shape[1], columns, context.executor, [&](core::Range some) {
    const core::View own = out.part({some.begin - columns.begin, some.end - columns.begin});
    if (call.weight.codes)
      return cpu::linear({a, some_rows(call.weight, some), {}, {}, own}, context);
    cpu::matmul({.a = a, .b = call.b.part(some), .bias = {}, .out = own, .slices = call.own_slices},
                context);
  });
}

}  // namespace plait::comm
