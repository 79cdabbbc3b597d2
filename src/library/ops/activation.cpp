// The activation functions: check the arguments, then launch.
#include "ops/operands.h"

using namespace plait;
using namespace plait::ops;

plait_status plait_activation(const plait_tensor* x, plait_activation_function function,
                              const plait_tensor* out, const plait_context* context) {
  return run_operator("activation", context, [&](Operands& operands) {
    const View values = operands.input("x", x);
    require(function >= PLAIT_SIGMOID && function <= PLAIT_EXP, "function is ", function,
            "; expected a plait_activation_function");
    const View results = operands.output("out", out, {values.shape, values, values.dtype}, values);
    const auto as_rows = [](const View& view) {
      return view.rank() == 0 ? view.with_unit_axis(0) : view;
    };
    operands.launch(&Backend::activation,
                    core::ActivationCall{as_rows(values), as_rows(results), function});
  });
}
