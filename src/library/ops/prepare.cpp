// Prepared weights.
#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/expert_rows.h"
#include "cpu/packed_weight.h"
#include "ops/linear.h"
#include "ops/packed_header.h"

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

namespace {

std::vector<cpu::WeightMatrix> matrices_of(const cpu::ExpertWeights& experts,
                                           const core::Weight& weight) {
  std::vector<cpu::WeightMatrix> matrices;
  matrices.reserve(weight.codes.shape[0]);
  for (int64_t expert = 0; expert < weight.codes.shape[0]; ++expert)
    matrices.push_back(experts.of(expert));
  return matrices;
}

core::Weight weight_of(const View& codes, const View& scales, const plait_linear_options& options) {
  core::Weight weight = {codes, scales};
  describe_weight(weight, options);
  if (codes.rank() == 2) add_expert_axis({&weight.codes, &weight.scales});
  return weight;
}

}  // namespace

plait_status plait_prepare_linear(const plait_tensor* weight, const plait_tensor* scales,
                                  const plait_linear_options* options, plait_prepared** prepared,
                                  const plait_context* context) {
  return run_operator("prepare_linear", context, [&](Operands& operands) {
    const View codes = operands.input("weight", weight, kCodeTypes);
    require(codes.device.kind == PLAIT_CPU, "weight is on device ", codes.device,
            "; only the CPU has this operator");
    require(codes.rank() == 2 || codes.rank() == 3, "weight has shape ", codes.shape,
            "; expected [N, K], or [E, N, K] for experts");
    require(codes.rank() == 2 || codes.shape[0] <= PLAIT_MAX_EXPERTS, "weight has shape ",
            codes.shape, "; the limit of experts is ", PLAIT_MAX_EXPERTS);
    require(std::max(codes.shape[-2], codes.shape[-1]) <= PLAIT_MAX_MATMUL_SIZE,
            "weight has shape ", codes.shape, "; the limit of N and K is ", PLAIT_MAX_MATMUL_SIZE);
    const View factors = scales == nullptr ? View{} : operands.input("scales", scales, kScaleTypes);
    if (options != nullptr) require_struct("options", options);
    const plait_linear_options given = options != nullptr ? *options : plait_linear_options{};
    const core::Weight stored = weight_of(codes, factors, given);
    require(prepared != nullptr, "prepared is missing");
    if (!operands.proceed()) return;
    const cpu::ExpertWeights experts(stored, operands.context.executor);
    const std::vector<cpu::WeightMatrix> matrices = matrices_of(experts, stored);
    const int64_t bytes =
        int64_t{sizeof(PackedHeader)} +
        (matrices.empty() ? 0 : std::ssize(matrices) * cpu::packed_bytes(matrices[0]));
    core::Buffer memory = core::allocate(bytes);
    new (memory.get()) PackedHeader{.bytes = bytes,
                                    .weight = PackedHeader::Array::of(codes),
                                    .scales = PackedHeader::Array::of(factors),
                                    .options = given};
    cpu::pack_weights(matrices, memory.get() + sizeof(PackedHeader), operands.context);
    plait_tensor tensor = plait_dense(memory.get(), PLAIT_UINT8, 1, &bytes);
    tensor.panel_stride = PLAIT_PACKED;
    *prepared = new plait_prepared{{std::move(memory), {}}, tensor};
  });
}

plait_status plait_unpack_linear(const plait_tensor* packed, const plait_tensor* weight,
                                 const plait_tensor* scales, const plait_context* context) {
  return run_operator("unpack_linear", context, [&](Operands& operands) {
    require_struct("packed", packed);
    require(is_packed(packed), "packed.panel_stride is ", packed->panel_stride,
            "; expected a weight from plait_prepare_linear");
    const PackedHeader& header = header_of(operands, "packed", *packed);
    const auto output = [&](const char* name, const plait_tensor* tensor, const View& like) {
      const View view =
          operands.output(name, tensor, {like.shape, like, like.dtype}, {}, {like.dtype});
      require(view.is_aligned() && (view.count() == 0 || view.flat_stride(0, view.rank()) == 1),
              name, " has strides ", view.strides, "; expected a row-major array");
      return view;
    };
    const View codes = output("weight", weight, header.weight.view("what was packed"));
    View factors = header.scales.view("what was packed");
    require(factors || scales == nullptr, "scales was given, but none were packed");
    if (factors) factors = output("scales", scales, factors);
    if (!operands.proceed()) return;
    const core::Weight stored = weight_of(codes, factors, header.options);
    const auto* memory = reinterpret_cast<const std::byte*>(&header + 1);
    for (const cpu::WeightMatrix& matrix :
         matrices_of({stored, operands.context.executor}, stored)) {
      cpu::unpack_weight(cpu::as_packed(matrix, memory), matrix);
      memory += cpu::packed_bytes(matrix);
    }
  });
}

const plait_tensor* plait_prepared_tensor(const plait_prepared* prepared) {
  return prepared == nullptr ? nullptr : &prepared->tensor;
}

void plait_prepared_free(plait_prepared* prepared) { delete prepared; }
