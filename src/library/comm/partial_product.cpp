#include "comm/partial_product.h"

#include "comm/slices.h"
#include "cpu/backend.h"

namespace plait::comm {

void partial_product(const Call& call, const core::View& a, core::Range columns, std::byte* to,
                     Group& group, const core::Context& context) {
  const core::View out = core::dense_view(to, PLAIT_FP32, {a.shape[0], length(columns)});
  for_each_slice(group, a.shape[0], a.shape[1], columns, context.executor, [&](core::Range some) {
    const core::View own = out.part({some.begin - columns.begin, some.end - columns.begin});
    if (call.weight.codes) return cpu::linear({a, call.weight, {}, {}, own, some.begin}, context);
    cpu::matmul({.a = a, .b = call.b.part(some), .bias = {}, .out = own, .slices = call.own_slices},
                context);
  });
}

}  // namespace plait::comm
