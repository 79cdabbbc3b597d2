// Prepared weights.
#include <algorithm>
#include <memory>

#include "ops/operands.h"

using namespace plait;
using namespace plait::ops;

struct plait_prepared {
  core::Prepared copy;
  plait_tensor tensor;
};

plait_status plait_prepare(const plait_tensor* w, plait_prepared** prepared,
                           const plait_context* context) {
  return run_operator("prepare", context, [&](Operands& operands) {
    const View weights = operands.input("w", w);
    require(weights.rank() == 2, "w has shape ", weights.shape, "; expected a matrix");
    require(prepared != nullptr, "prepared is missing");
    if (!operands.proceed()) return;
    auto result = std::make_unique<plait_prepared>();
    result->copy = operands.backend().prepare(weights, operands.context);
    const core::View& view = result->copy.view;
    result->tensor = plait_dense(view.data, view.dtype, view.rank(), view.shape.begin());
    std::ranges::copy(view.strides, result->tensor.strides);
    result->tensor.panel_stride = view.panel_stride;
    result->tensor.device = weights.device.kind;
    result->tensor.device_index = weights.device.index;
    *prepared = result.release();
  });
}

const plait_tensor* plait_prepared_tensor(const plait_prepared* prepared) {
  return prepared == nullptr ? nullptr : &prepared->tensor;
}

void plait_prepared_free(plait_prepared* prepared) { delete prepared; }
