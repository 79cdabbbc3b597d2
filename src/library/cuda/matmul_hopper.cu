// Launches the matmul that only sm_90 has.
#include "cuda/kernels/matmul/hopper.h"
#include "cuda/matmul.h"

namespace plait::cuda {
namespace {

CUtensorMap map_of(const Operand& operand, int64_t depth, int tile_lines) {
  static auto* const kEncode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(operand.is_along_k ? depth : operand.lines),
                              static_cast<cuuint64_t>(operand.is_along_k ? operand.lines : depth)};
  const auto stride = static_cast<cuuint64_t>(operand.stride * 2);
  const cuuint32_t box[] = {kBox, static_cast<cuuint32_t>(box_lines(operand, tile_lines))};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  const CUresult status =
      kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<std::byte*>(operand.data), sizes,
              &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    core::fail(PLAIT_RUNTIME_ERROR, "CUDA failed while describing a matrix: error ", status);
  }
  return map;
}

template <class T, class Shape>
auto* kernel_for(const MatmulJob& job) {
  if (job.a.is_along_k) {
    return job.b.is_along_k ? hopper_matmul_kernel<T, Shape, true, true>
                            : hopper_matmul_kernel<T, Shape, true, false>;
  }
  return job.b.is_along_k ? hopper_matmul_kernel<T, Shape, false, true>
                          : hopper_matmul_kernel<T, Shape, false, false>;
}

template <class Shape>
void launch(MatmulJob& job, plait_dtype dtype, Queue& queue) {
  const int64_t tiles = job.tiles(Shape::kRows, Shape::kColumns);
  share_out(job, Shape::kRows, Shape::kColumns, queue);
  const int64_t tasks = tiles * job.shares;
  queue.launch(dtype == PLAIT_FP16 ? kernel_for<core::Half, Shape>(job)
                                   : kernel_for<core::BFloat16, Shape>(job),
               {.blocks = core::min(tasks, queue.gpu().multiprocessors),
                .shared_bytes = sizeof(HopperShared<Shape>),
                .threads = Shape::kBlockThreads},
               HopperJob{map_of(job.a, job.depth, Shape::kRows),
                         map_of(job.b, job.depth, Shape::kColumns), job, static_cast<int>(tasks)});
}

// In clocks for each step of K: waves of tiles, which the tensor cores or else the copies bound.
template <class Shape>
int64_t cost_of(const MatmulJob& job, const Gpu& gpu) {
  const int64_t waves =
      core::divide_up(job.tiles(Shape::kRows, Shape::kColumns), gpu.multiprocessors);
  return waves *
         std::max(Shape::kRows * Shape::kColumns / 32, (Shape::kRows + Shape::kColumns) * 5 / 2);
}

int64_t cheapest_columns(const MatmulJob& job, const Gpu& gpu) {
  const int64_t square = cost_of<SquareHopperShape>(job, gpu);
  if (cost_of<SmallHopperShape>(job, gpu) <= square) return SmallHopperShape::kColumns;
  return cost_of<WideHopperShape>(job, gpu) <= square ? WideHopperShape::kColumns
                                                      : SquareHopperShape::kColumns;
}

}  // namespace

bool launch_on_hopper(MatmulJob& job, plait_dtype dtype, Queue& queue) {
  constexpr bool kIsBuilt = PLAIT_CUDA_HOPPER;
  const Gpu& gpu = queue.gpu();
  if (!kIsBuilt || gpu.architecture != 90 || (dtype != PLAIT_FP16 && dtype != PLAIT_BF16))
    return false;
  const int64_t columns =
      core::knob_or(queue.context().plan.block_columns, cheapest_columns(job, gpu));
  if (columns <= SmallHopperShape::kColumns) {
    launch<SmallHopperShape>(job, dtype, queue);
  } else if (job.chunks() == 1 && columns >= WideHopperShape::kColumns) {
    launch<WideHopperShape>(job, dtype, queue);
  } else {
    launch<SquareHopperShape>(job, dtype, queue);
  }
  return true;
}

}  // namespace plait::cuda
