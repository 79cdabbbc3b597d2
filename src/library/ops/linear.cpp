// `linear`, `grouped_linear` and their backward passes: check the arguments, then launch.
#include "ops/linear.h"

#include <bit>

#include "ops/packed_header.h"
#include "tuning/table.h"

using namespace plait;
using namespace plait::ops;

namespace {

// The length that cuts `size` into `count` blocks: the power of two that does, of which there is at
// most one, or else an exact division. 0 if there is none.
int64_t block_length(int64_t size, int64_t count) {
  if (count == 1 || size == 0) return count <= 1 ? std::max<int64_t>(size, 1) : 0;
  if (count == 0) return 0;
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(core::divide_up(size, count)));
  return core::divide_up(size, power) == count ? power : size % count == 0 ? size / count : 0;
}

void place_part(const plait_linear_options& options, core::Weight& weight) {
  const int64_t first = weight.first_column = options.first_column;
  const bool is_whole = first == 0 && options.whole_columns == 0;
  const int64_t whole = weight.whole_depth = is_whole ? weight.depth : options.whole_columns;
  require(first >= 0 && whole >= first && whole <= PLAIT_MAX_MATMUL_SIZE &&
              weight.depth <= whole - first,
          "part is (", first, ", ", whole, "); expected room for x's ", weight.depth,
          " columns, among at most ", PLAIT_MAX_MATMUL_SIZE);
  require(
      first % core::kRun == 0 && (weight.depth % core::kRun == 0 || first + weight.depth == whole),
      "part is (", first, ", ", whole, "), for ", weight.depth,
      " columns; expected them to start and end at multiples of ", core::kRun, ", or at the end");
}

void fit_scales(const plait_linear_options& options, core::Weight& weight) {
  const View& codes = weight.codes;
  const bool is_quantised = core::bits_of(weight.format) <= 8;
  const View scales = weight.scales;
  if (!scales) {
    require(!is_quantised, "scales is missing, but ", codes.name, " has dtype ",
            core::name_of(codes.dtype));
    require(options.block_rows == 0 && options.block_columns == 0, "block is (", options.block_rows,
            ", ", options.block_columns, "), but there are no scales");
    return;
  }
  require(is_quantised, "scales was given, but ", codes.name, " has dtype ",
          core::name_of(codes.dtype), ", which takes none");
  const int axis = codes.rank() - 2;
  const Shape matrix = {codes.shape[axis], weight.depth};
  require(scales.rank() >= axis && scales.rank() <= codes.rank() &&
              scales.shape.first(axis) == codes.shape.first(axis),
          "scales has shape ", scales.shape, "; expected [", axis > 0 ? "E, " : "",
          "blocks down, blocks across], as ", codes.name, " has shape ", codes.shape);
  while (weight.scales.rank() < codes.rank())
    weight.scales = weight.scales.with_unit_axis(weight.scales.rank());
  Shape block = {options.block_rows, options.block_columns};
  require(block[0] >= 0 && block[1] >= 0, "block is (", block[0], ", ", block[1],
          "); expected positive sizes");
  require(block[1] > 0 || weight.depth == weight.whole_depth,
          "block is missing, but the scales of a part do not show it");
  const Shape first = {0, weight.first_column};
  const Shape whole = {matrix[0], weight.whole_depth};
  for (int k = 0; k < 2; ++k) {
    const int64_t count = weight.scales.shape[axis + k];
    if (block[k] == 0) block[k] = block_length(matrix[k], count);
    require(block[k] > 0, "scales has shape ", scales.shape, ", which does not cut ", codes.name,
            " of shape ", matrix, " into blocks");
    const int64_t length = core::min(block[k], std::max<int64_t>(whole[k], 1));
    const int64_t touched = core::divide_up(first[k] % length + matrix[k], length);
    require(matrix[k] == 0 || touched == count, "scales has shape ", scales.shape, ", but ",
            codes.name, " of shape ", matrix, " has ", touched, " blocks of ", block[k],
            k == 0 ? " rows" : " columns");
    (k == 0 ? weight.block_rows : weight.block_columns) = length;
  }
  require(block[1] % core::kRun == 0 || block[1] >= whole[1], "scales has shape ", scales.shape,
          ", which cuts ", codes.name, " of shape ", matrix, " into blocks of ", block[1],
          " columns; expected a multiple of ", core::kRun, ", or all ", whole[1]);
}

// A packed weight brings its scales and its block. Its part is the call's, or else its own.
void take_packed(Operands& operands, const char* name, const LinearArguments& given,
                 plait_linear_options& options, core::Weight& weight) {
  const PackedHeader& header = header_of(operands, name, *given.weight);
  require(given.scales == nullptr, "scales was given, but ", name, " is prepared, and has its own");
  require(options.block_rows == 0 && options.block_columns == 0, "block is (", options.block_rows,
          ", ", options.block_columns, "), but ", name, " is prepared, and has its own");
  weight.codes = header.weight.view(name);
  weight.scales = header.scales.view("scales");
  weight.packed = reinterpret_cast<const std::byte*>(&header + 1);
  options.block_rows = header.options.block_rows;
  options.block_columns = header.options.block_columns;
  if (options.first_column == 0 && options.whole_columns == 0) options = header.options;
}

}  // namespace

void plait::ops::describe_weight(core::Weight& weight, const plait_linear_options& options) {
  const View& codes = weight.codes;
  weight.format = core::format_of(codes.dtype);
  weight.depth = codes.shape[-1] * (weight.format == core::WeightFormat::kFp4 ? 2 : 1);
  place_part(options, weight);
  fit_scales(options, weight);
}

core::LinearCall plait::ops::linear_inputs(Operands& operands, const LinearArguments& given,
                                           bool reads_panels) {
  const char* const name = given.is_grouped ? "weights" : "weight";
  core::LinearCall call;
  const View& x = call.x = operands.input("x", given.x);
  if (given.options != nullptr) require_struct("options", given.options);
  plait_linear_options options = given.options != nullptr ? *given.options : plait_linear_options{};
  if (is_packed(given.weight)) {
    take_packed(operands, name, given, options, call.weight);
  } else {
    call.weight.codes = reads_panels ? operands.weights(name, given.weight, kCodeTypes)
                                     : operands.input(name, given.weight, kCodeTypes);
    if (given.scales != nullptr)
      call.weight.scales = operands.input("scales", given.scales, kScaleTypes);
  }
  const View& codes = call.weight.codes;
  require(x.rank() >= 1, "x has shape []; expected [..., K]");
  const bool is_fp4 = core::format_of(codes.dtype) == core::WeightFormat::kFp4;
  require(codes.rank() == (given.is_grouped ? 3 : 2) &&
              codes.shape[-1] * (is_fp4 ? 2 : 1) == x.shape[-1],
          name, " has shape ", codes.shape, "; expected [", given.is_grouped ? "E, N, " : "N, ",
          x.shape[-1], is_fp4 ? " / 2] bytes of MXFP4" : "]", ", as x has shape ", x.shape);
  Shape rows = x.shape.first(x.rank() - 1);
  if (given.is_grouped) {
    require(codes.shape[0] <= PLAIT_MAX_EXPERTS, name, " has shape ", codes.shape,
            "; the limit of experts is ", PLAIT_MAX_EXPERTS);
    const View& experts = call.experts =
        operands.input("experts", given.experts, {PLAIT_INT32, PLAIT_INT64});
    if (rows.size() > 0 && rows.size() == experts.rank() && rows[-1] == 1)
      rows[-1] = experts.shape[-1];
    require(rows.size() > 0 && experts.shape == rows, "experts has shape ", experts.shape,
            ", but x has shape ", x.shape, "; expected [..., k], and [..., k, K] or [..., 1, K]");
  }
  require(std::max({rows.product(), codes.shape[-2], x.shape[-1]}) <= PLAIT_MAX_MATMUL_SIZE,
          "x has shape ", x.shape, " and ", name, " has shape ", codes.shape,
          "; the limit of each size, and of all rows, is ", PLAIT_MAX_MATMUL_SIZE);
  call.bias = operands.optional("bias", given.bias, {codes.shape.first(codes.rank() - 1), codes});
  describe_weight(call.weight, options);
  call.out.shape = rows + Shape{codes.shape[-2]};
  return call;
}

View plait::ops::linear_output(Operands& operands, const View& x, const plait_tensor* out,
                               const Shape& shape) {
  require_struct("out", out);
  const plait_dtype dtype = is_request(out) && out->dtype == PLAIT_NO_DTYPE ? x.dtype : out->dtype;
  require_dtype(is_request(out) ? "out_dtype" : "out", dtype);
  return operands.output("out", out, {shape, x, dtype});
}

void plait::ops::add_expert_axis(std::initializer_list<View*> views) {
  for (View* const view : views) {
    if (*view) *view = view->with_unit_axis(0);
  }
}

namespace {

void run_linear(Operands& operands, const LinearArguments& given, const plait_tensor* out) {
  core::LinearCall call = linear_inputs(operands, given, true);
  call.out = linear_output(operands, call.x, out, call.out.shape);
  if (!given.is_grouped) add_expert_axis({&call.weight.codes, &call.weight.scales, &call.bias});
  tuning::consult(operands.context, call.x.device, [&] { return tuning::linear_key(call); });
  operands.launch(&Backend::linear, call);
}

void run_linear_backward(Operands& operands, const LinearArguments& given,
                         const plait_tensor* grad_out, const plait_tensor* grad_x,
                         const plait_tensor* grad_weight, const plait_tensor* grad_bias) {
  core::LinearGradCall call;
  core::LinearCall& inputs = call.forward = linear_inputs(operands, given, false);
  View& codes = inputs.weight.codes;
  inputs.out = call.grad_out = operands.input("grad_out", grad_out, {inputs.out.shape, inputs.x});
  require(grad_weight == nullptr || !inputs.weight.scales, codes.name, " has dtype ",
          core::name_of(codes.dtype), ", and a quantised weight has no gradient");
  require(grad_weight == nullptr || inputs.weight.packed == nullptr, codes.name,
          " is prepared, and so has no gradient");
  call.grad_x = operands.gradient("grad_x", grad_x, inputs.x);
  call.grad_weight =
      operands.gradient(given.is_grouped ? "grad_weights" : "grad_weight", grad_weight, codes);
  call.grad_bias = operands.gradient("grad_bias", grad_bias, inputs.bias);
  if (!given.is_grouped)
    add_expert_axis({&codes, &inputs.weight.scales, &call.grad_weight, &call.grad_bias});
  operands.launch(&Backend::linear_backward, call);
}

}  // namespace

plait_status plait_linear(const plait_tensor* x, const plait_tensor* weight,
                          const plait_tensor* bias, const plait_tensor* scales,
                          const plait_linear_options* options, const plait_tensor* out,
                          const plait_context* context) {
  return run_operator("linear", context, run_linear,
                      LinearArguments{x, weight, nullptr, bias, scales, options, false}, out);
}

plait_status plait_grouped_linear(const plait_tensor* x, const plait_tensor* weights,
                                  const plait_tensor* experts, const plait_tensor* bias,
                                  const plait_tensor* scales, const plait_linear_options* options,
                                  const plait_tensor* out, const plait_context* context) {
  return run_operator("grouped_linear", context, run_linear,
                      LinearArguments{x, weights, experts, bias, scales, options, true}, out);
}

plait_status plait_linear_backward(const plait_tensor* grad_out, const plait_tensor* x,
                                   const plait_tensor* weight, const plait_tensor* bias,
                                   const plait_tensor* scales, const plait_linear_options* options,
                                   const plait_tensor* grad_x, const plait_tensor* grad_weight,
                                   const plait_tensor* grad_bias, const plait_context* context) {
  return run_operator("linear_backward", context, run_linear_backward,
                      LinearArguments{x, weight, nullptr, bias, scales, options, false}, grad_out,
                      grad_x, grad_weight, grad_bias);
}

plait_status plait_grouped_linear_backward(
    const plait_tensor* grad_out, const plait_tensor* x, const plait_tensor* weights,
    const plait_tensor* experts, const plait_tensor* bias, const plait_tensor* scales,
    const plait_linear_options* options, const plait_tensor* grad_x,
    const plait_tensor* grad_weights, const plait_tensor* grad_bias, const plait_context* context) {
  return run_operator("grouped_linear_backward", context, run_linear_backward,
                      LinearArguments{x, weights, experts, bias, scales, options, true}, grad_out,
                      grad_x, grad_weights, grad_bias);
}
