// Every operator of plait.h, with the names of its tensors and numbers. Its structs, group and
// context are known by their types, and Python's arguments are matched to all of them by name.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "call.h"

namespace plait::python {
namespace {

struct Operation {
  const char* name;
  const char* operands;
  nb::object (*run)(Call& call);
};

#define PLAIT_OPERATION_ON(name, function, operands)                       \
  Operation {                                                              \
    #name, operands, [](Call& call) { return call.run(plait_##function); } \
  }
#define PLAIT_OPERATION(name, operands) PLAIT_OPERATION_ON(name, name, operands)

constexpr std::array kOperations = {
    PLAIT_OPERATION(static_pre, "x h out"),
    PLAIT_OPERATION(static_pre_backward, "grad_out x h grad_x grad_h"),
    PLAIT_OPERATION(static_post, "y h out"),
    PLAIT_OPERATION(static_post_backward, "grad_out y h grad_y grad_h"),
    PLAIT_OPERATION(static_res, "x h out"),
    PLAIT_OPERATION(static_res_backward, "grad_out x h grad_x grad_h"),
    PLAIT_OPERATION(mhc_weights, "x pre post comb"),
    PLAIT_OPERATION(mhc_weights_backward, "grad_pre grad_post grad_comb x grad_x"),
    PLAIT_OPERATION(mhc_mix, "x pre u"),
    PLAIT_OPERATION(mhc_mix_backward, "grad_u x pre grad_x grad_pre"),
    PLAIT_OPERATION(mhc_pre, "x u post comb"),
    PLAIT_OPERATION(mhc_pre_backward, "grad_u grad_post grad_comb x grad_x"),
    PLAIT_OPERATION(mhc_post, "y x post comb out"),
    PLAIT_OPERATION(mhc_post_backward, "grad_out y x post comb grad_y grad_x grad_post grad_comb"),
    PLAIT_OPERATION(mhc_post_pre, "y x post comb out u next_post next_comb"),
    PLAIT_OPERATION(mhc_post_pre_backward,
                    "grad_out grad_u grad_next_post grad_next_comb y x post comb out "
                    "grad_y grad_x grad_post grad_comb"),
    PLAIT_OPERATION(mhc_delayed_post_pre, "y x pre post comb out u next_pre next_post next_comb"),
    PLAIT_OPERATION(mhc_delayed_post_pre_backward,
                    "grad_out grad_u grad_next_pre grad_next_post grad_next_comb y x pre post comb "
                    "out grad_y grad_x grad_pre grad_post grad_comb"),
    PLAIT_OPERATION(mhc_head, "x u"),
    PLAIT_OPERATION(mhc_head_backward, "grad_u x grad_x"),
    PLAIT_OPERATION(sinkhorn, "logits comb"),
    PLAIT_OPERATION(sinkhorn_backward, "grad_comb logits grad_logits"),
    PLAIT_OPERATION(stream_norm, "x weight eps out"),
    PLAIT_OPERATION(stream_norm_backward, "grad_out x weight eps grad_x grad_weight"),
    PLAIT_OPERATION(gated_mix, "x logits u"),
    PLAIT_OPERATION(gated_mix_backward, "grad_u x logits grad_x grad_logits"),
    PLAIT_OPERATION(rms_norm, "x weight eps out"),
    PLAIT_OPERATION(rms_norm_backward, "grad_out x weight eps grad_x grad_weight"),
    PLAIT_OPERATION(matmul, "a b bias out split_k"),
    PLAIT_OPERATION(linear, "x weight bias scales out"),
    PLAIT_OPERATION(linear_backward, "grad_out x weight bias scales grad_x grad_weight grad_bias"),
    PLAIT_OPERATION(grouped_linear, "x weights experts bias scales out"),
    PLAIT_OPERATION(grouped_linear_backward,
                    "grad_out x weights experts bias scales "
                    "grad_x grad_weights grad_bias"),
    PLAIT_OPERATION(attention, "q k v mask sinks causal window scale out"),
    PLAIT_OPERATION(activation, "x function out"),
    PLAIT_OPERATION(all_reduce, "x out"),
    PLAIT_OPERATION(reduce_scatter, "x out"),
    PLAIT_OPERATION(all_gather, "x total_rows out"),
    PLAIT_OPERATION_ON(matmul_all_reduce, sliced_matmul_all_reduce, "a b bias slices out"),
    PLAIT_OPERATION_ON(matmul_reduce_scatter, sliced_matmul_reduce_scatter, "a b bias slices out"),
    PLAIT_OPERATION(linear_all_reduce, "x weight bias scales out"),
    PLAIT_OPERATION(linear_reduce_scatter, "x weight bias scales out"),
    PLAIT_OPERATION(all_gather_matmul, "a b bias total_rows out gathered"),
};

// Returns a function that takes `parameters` by position.
nb::object bind(const Frontend& frontend, const std::string& name,
                const Signature::Parameters& parameters, const std::vector<std::string>& results,
                bool takes_panels) {
  const auto* const operation = std::ranges::find(kOperations, name, &Operation::name);
  if (operation == kOperations.end()) throw nb::key_error(name.c_str());
  return nb::cpp_function([&frontend, operation, keeps_frontend = nb::find(frontend),
                           signature = Signature(operation->operands, parameters, results,
                                                 takes_panels)](const nb::args& arguments) {
    Call call(frontend, signature, arguments);
    try {
      return operation->run(call);
    } catch (...) {
      call.skip_if_uncounted();
      throw;
    }
  });
}

}  // namespace

void bind_operators(nb::module_& module, nb::class_<Frontend>& frontend) {
  const nb::dict operands;
  for (const Operation& operation : kOperations)
    operands[operation.name] = nb::str(operation.operands).attr("split")();
  module.attr("OPERANDS") = operands;
  frontend.def("bind", &bind);
}

}  // namespace plait::python
