// The kernels of `matmul` and `linear`. Compiled once for each instruction-set level, into the
// namespace that PLAIT_ISA names.
#include "cpu/kernels.h"
#include "cpu/kernels/product/blocks.h"
#include "cpu/kernels/product/widen.h"

#ifdef PLAIT_HAS_PAIRS
#include "cpu/kernels/product/bf16_units.h"
#elif defined(PLAIT_HAS_SIGNED_BYTES)
#include "cpu/kernels/product/subnormal_unit.h"
#endif

namespace plait::cpu::PLAIT_ISA {
namespace {

template <class Unit>
bool multiply_bf16(const ProductJob& job, const ProductTask& task, float* workspace) {
  return Unit::takes(job.weight, length(task.rows)) && TaskLoops<Unit>(job, task, workspace).run();
}

// A level with bf16 instructions adds only its unit, to the kernels of a level below it.
#ifndef PLAIT_HAS_PAIRS

int64_t product_workspace_floats(const WeightMatrix& weight, int64_t task_rows) {
  return WorkspaceLayout(weight, task_rows).end;
}

void multiply(const ProductJob& job, const ProductTask& task, float* workspace) {
  TaskLoops<Fp32Unit>(job, task, workspace).run();
}

void pack_codes(const WeightMatrix& weight, int64_t column, std::byte* to) {
  const int64_t runs = runs_of(weight.depth);
  if (weight.columns - column < kGroupColumns) std::memset(to, 0, runs * cell_bytes(weight.format));
  // A few cells at a time, so that their lines are written whole while they are in cache.
  const int64_t step = kSmallBlockBytes / cell_bytes(weight.format);
  const int64_t ticks = step / strip_runs(weight.format) * (kGroupColumns / kLanes);
  for (int64_t run = 0; run < runs; run += step) {
    const bool is_last = run + step >= runs;
    Prefetcher ahead(
        weight, core::up_to(column + (is_last ? kGroupColumns : 0), kGroupColumns, weight.columns),
        core::up_to(is_last ? 0 : run + step, step, runs), ticks);
    with_format(weight.format, [&]<WeightFormat kFormat>() {
      pack_along_k<kFormat>(weight, column, core::up_to(run, step, runs),
                            to + run * cell_bytes(kFormat), ahead);
    });
  }
}

#endif

}  // namespace

#ifdef PLAIT_HAS_TILES
const BFloat16Product kBFloat16Product = {TileUnit::kRows, multiply_bf16<TileUnit>};
#elif defined(PLAIT_HAS_PAIRS)
const BFloat16Product kBFloat16Product = {DotUnit::kRows, multiply_bf16<DotUnit>};
#elif defined(PLAIT_HAS_SIGNED_BYTES)
const BFloat16Product kBFloat16Product = {SubnormalUnit::kRows, multiply_bf16<SubnormalUnit>};
#endif

#ifndef PLAIT_HAS_PAIRS
const ProductKernels kProducts = {
    Fp32Unit::kRows, product_workspace_floats, multiply, pack_codes, pack_scales, widen};
#endif

}  // namespace plait::cpu::PLAIT_ISA
