// The collectives: check what one rank can check alone, then run.
#include "comm/collectives.h"

#include <bit>

#include "ops/linear.h"
#include "ops/matmul.h"
#include "tuning/table.h"

using namespace plait;
using namespace plait::ops;
using comm::Pattern;

namespace {

// x's shape, with the first axis that the pattern gives it. That axis must be one of x's first
// `axes`.
Shape shape_after(const comm::Call& call, int axes, const plait_group* group) {
  require(group != nullptr, "group is missing");
  const View& x = call.x;
  if (x.device.kind == PLAIT_CUDA) group->require_reach(x.device);
  Shape shape = x.shape;
  if (call.pattern == Pattern::kAllReduce) return shape;
  require(axes >= 1, x.name, " has shape ", shape, ", so it has no rows to share out");
  require(call.total_rows >= PLAIT_EQUAL_SHARES, "total_rows is ", call.total_rows,
          "; expected 0 or more, or PLAIT_EQUAL_SHARES");
  if (call.pattern == Pattern::kReduceScatter) {
    shape[0] = length(core::share_of(shape[0], group->size(), group->rank()));
  } else {
    shape[0] = call.total_rows >= 0 ? call.total_rows : shape[0] * group->size();
  }
  return shape;
}

core::Plan plan_of(const plait_plan* plan) {
  if (plan == nullptr) return {};
  for (const auto& [name, value] :
       {std::pair{"tile_rows", plan->tile_rows}, {"tile_columns", plan->tile_columns}}) {
    require(value >= 0 && value <= INT32_MAX, "plan.", name, " is ", value, "; expected 0 to ",
            INT32_MAX);
  }
  require(plan->lag >= 0 && plan->lag < comm::kSlots, "plan.lag is ", plan->lag, "; expected 0 to ",
          comm::kSlots - 1);
  return {.tile_rows = plan->tile_rows, .tile_columns = plan->tile_columns, .lag = plan->lag};
}

tuning::Op tuned_op(const comm::Call& call) {
  if (call.pattern == Pattern::kAllReduce) return tuning::Op::kMatmulAllReduce;
  if (call.pattern == Pattern::kReduceScatter) return tuning::Op::kMatmulReduceScatter;
  return call.gathered ? tuning::Op::kAllGatherMatmulWithGatherResult
                       : tuning::Op::kAllGatherMatmul;
}

void launch(Operands& operands, const comm::Call& call, plait_group* group) {
  core::Context& context = operands.context;
  context.plan = plan_of(operands.given.plan);
  if (call.b && !call.weight.codes) {
    tuning::consult(context, call.x.device, [&] {
      return tuning::product_key(tuned_op(call), call.x, call.b, group->size(), group->hosts());
    });
  }
  if (operands.proceed()) comm::run(call, *group, context);
}

plait_status plain(const char* name, Pattern pattern, const plait_tensor* x, int64_t total_rows,
                   const plait_tensor* out, plait_group* group, const plait_context* context) {
  return guard(name, group, [&] {
    Operands operands(context);
    comm::Call call = {name, pattern, operands.input("x", x), {}, {}, {}, {}, total_rows};
    call.out =
        operands.output("out", out, {shape_after(call, call.x.rank(), group), call.x, call.x.dtype},
                        pattern == Pattern::kAllReduce ? call.x : View{});
    launch(operands, call, group);
  });
}

int64_t own_slices_of(int64_t slices, const View& a, const plait_group& group) {
  using core::kMostSlices;
  if (slices == 0) return 1;
  require(slices > 0 && slices <= kMostSlices && std::has_single_bit<uint64_t>(slices) &&
              slices % group.size() == 0,
          "slices is ", slices, "; expected a power of two up to ", kMostSlices,
          " that is a multiple of the group's size, ", group.size());
  const int64_t own = slices / group.size();
  require(a.shape[-1] % own == 0, "slices is ", slices, ", of which this rank has ", own,
          ", but a has shape ", a.shape);
  require(own == 1 || a.device.kind == PLAIT_CPU, "slices is ", slices, ", but a is on ", a.device,
          "; only the CPU cuts a rank's K");
  return own;
}

plait_status fused_linear(const char* name, Pattern pattern, const LinearArguments& given,
                          const plait_tensor* out, plait_group* group,
                          const plait_context* context) {
  return guard(name, group, [&] {
    Operands operands(context);
    const core::LinearCall inputs = linear_inputs(operands, given, true);
    require(inputs.x.device.kind == PLAIT_CPU, "x is on ", inputs.x.device,
            "; only the CPU has this operator");
    const int64_t columns = inputs.out.shape[-1];
    const View b = core::dense_view(nullptr, inputs.x.dtype, {inputs.weight.depth, columns});
    comm::Call call = {name, pattern, inputs.x, b, inputs.bias, {}, {}};
    Shape shape = shape_after(call, call.x.rank() - 1, group);
    shape[-1] = columns;
    call.out = linear_output(operands, call.x, out, shape);
    call.weight = inputs.weight;
    add_expert_axis({&call.weight.codes, &call.weight.scales});
    launch(operands, call, group);
  });
}

plait_status fused(const char* name, Pattern pattern, const plait_tensor* a, const plait_tensor* b,
                   const plait_tensor* bias, int64_t total_rows, const plait_tensor* out,
                   const plait_tensor* gathered, plait_group* group, const plait_context* context,
                   int64_t slices = 0) {
  return guard(name, group, [&] {
    Operands operands(context);
    const core::MatmulCall inputs = matmul_inputs(operands, a, b, bias);
    comm::Call call = {name, pattern, inputs.a, inputs.b, inputs.bias, {}, {}, total_rows};
    const Shape shape = shape_after(call, call.x.rank() - 1, group);
    call.own_slices = own_slices_of(slices, call.x, *group);
    call.out = matmul_output(operands, inputs, out, shape.first(shape.size() - 1));
    if (gathered != nullptr)
      call.gathered = operands.output("gathered", gathered, {shape, call.x, call.x.dtype});
    launch(operands, call, group);
  });
}

}  // namespace

plait_status plait_all_reduce(const plait_tensor* x, const plait_tensor* out, plait_group* group,
                              const plait_context* context) {
  return plain("all_reduce", Pattern::kAllReduce, x, PLAIT_EQUAL_SHARES, out, group, context);
}

plait_status plait_reduce_scatter(const plait_tensor* x, const plait_tensor* out,
                                  plait_group* group, const plait_context* context) {
  return plain("reduce_scatter", Pattern::kReduceScatter, x, PLAIT_EQUAL_SHARES, out, group,
               context);
}

plait_status plait_all_gather(const plait_tensor* x, int64_t total_rows, const plait_tensor* out,
                              plait_group* group, const plait_context* context) {
  return plain("all_gather", Pattern::kAllGather, x, total_rows, out, group, context);
}

plait_status plait_matmul_all_reduce(const plait_tensor* a, const plait_tensor* b,
                                     const plait_tensor* bias, const plait_tensor* out,
                                     plait_group* group, const plait_context* context) {
  return plait_sliced_matmul_all_reduce(a, b, bias, 0, out, group, context);
}

plait_status plait_sliced_matmul_all_reduce(const plait_tensor* a, const plait_tensor* b,
                                            const plait_tensor* bias, int64_t slices,
                                            const plait_tensor* out, plait_group* group,
                                            const plait_context* context) {
  return fused("matmul_all_reduce", Pattern::kAllReduce, a, b, bias, PLAIT_EQUAL_SHARES, out,
               nullptr, group, context, slices);
}

plait_status plait_linear_all_reduce(const plait_tensor* x, const plait_tensor* weight,
                                     const plait_tensor* bias, const plait_tensor* scales,
                                     const plait_linear_options* options, const plait_tensor* out,
                                     plait_group* group, const plait_context* context) {
  return fused_linear("linear_all_reduce", Pattern::kAllReduce,
                      {x, weight, nullptr, bias, scales, options, false}, out, group, context);
}

plait_status plait_matmul_reduce_scatter(const plait_tensor* a, const plait_tensor* b,
                                         const plait_tensor* bias, const plait_tensor* out,
                                         plait_group* group, const plait_context* context) {
  return plait_sliced_matmul_reduce_scatter(a, b, bias, 0, out, group, context);
}

plait_status plait_sliced_matmul_reduce_scatter(const plait_tensor* a, const plait_tensor* b,
                                                const plait_tensor* bias, int64_t slices,
                                                const plait_tensor* out, plait_group* group,
                                                const plait_context* context) {
  return fused("matmul_reduce_scatter", Pattern::kReduceScatter, a, b, bias, PLAIT_EQUAL_SHARES,
               out, nullptr, group, context, slices);
}

plait_status plait_linear_reduce_scatter(const plait_tensor* x, const plait_tensor* weight,
                                         const plait_tensor* bias, const plait_tensor* scales,
                                         const plait_linear_options* options,
                                         const plait_tensor* out, plait_group* group,
                                         const plait_context* context) {
  return fused_linear("linear_reduce_scatter", Pattern::kReduceScatter,
                      {x, weight, nullptr, bias, scales, options, false}, out, group, context);
}

plait_status plait_all_gather_matmul(const plait_tensor* a, const plait_tensor* b,
                                     const plait_tensor* bias, int64_t total_rows,
                                     const plait_tensor* out, const plait_tensor* gathered,
                                     plait_group* group, const plait_context* context) {
  return fused("all_gather_matmul", Pattern::kAllGather, a, b, bias, total_rows, out, gathered,
               group, context);
}
