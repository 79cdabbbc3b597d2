// The matmul for every GPU: asynchronous copies into a ring of shared tiles, and `mma`. fp32 has
// the same pipeline with plain multiply-adds, as the tensor cores would drop half of its digits.
#pragma once

#include "cuda/kernels/matmul/job.h"

namespace plait::cuda {

// A square tile of the result, which kWarps warps cover with kDown by kAcross `mma` tiles each.
template <int kDownTiles, int kAcrossTiles, int kWarpsAcrossTile, int kStepBytesOfK>
struct GeneralShape {
  static constexpr int kDown = kDownTiles;
  static constexpr int kAcross = kAcrossTiles;
  static constexpr int kWarpsAcross = kWarpsAcrossTile;
  static constexpr int kSide = 8 * kAcross * kWarpsAcross;
  static constexpr int kStepBytes = kStepBytesOfK;
  static constexpr int kStages = 3;
  static_assert(16 * kDown * kWarps / kWarpsAcross == kSide);
};
using LargeGeneralShape = GeneralShape<2, 8, 2, 64>;
using SmallGeneralShape = GeneralShape<1, 1, 4, 256>;

// One step of K of one operand, lying as it does in memory, with rows padded off each other's
// banks.
template <class T, class Shape>
class SharedTile {
 public:
  static constexpr int kStep = Shape::kStepBytes / sizeof(T);

  // Beyond the operand's ends it is zero.
  PLAIT_DEVICE void start_copy(const Operand& from, int64_t first_line, int64_t first_k,
                               int64_t depth) {
    constexpr int kRun = kColumnsOf<T>;
    PLAIT_UNROLL
    for (int first = 0; first < Shape::kSide * kStep / kRun; first += kThreads) {
      const int start = (first + thread_index()) * kRun;
      const int line = from.is_along_k ? start / kStep : start % Shape::kSide;
      const int k = from.is_along_k ? start % kStep : start / Shape::kSide;
      const int64_t lines_left = from.lines - first_line - line;
      const int64_t k_left = depth - first_k - k;
      const bool exists = lines_left > 0 && k_left > 0;
      const int64_t offset = from.is_along_k ? (first_line + line) * from.stride + first_k + k
                                             : (first_k + k) * from.stride + first_line + line;
      const int64_t count = core::min(from.is_along_k ? k_left : lines_left, kRun);
      copy_async(values_ + index(from.is_along_k, line, k),
                 reinterpret_cast<const T*>(from.data) + (exists ? offset : 0),
                 exists ? static_cast<int>(count * sizeof(T)) : 0);
    }
  }

  // Sixteen lines by sixteen of K, as `mma` takes its left operand.
  PLAIT_DEVICE void load_fragment(bool is_along_k, int line, int k, uint32_t (&words)[4]) const {
    const int within = lane_index() % 8;
    line += lane_index() / 8 % 2 * 8;
    k += lane_index() / 16 * 8;
    if (is_along_k) {
      load_matrices<false>(words, values_ + index(true, line + within, k));
    } else {
      load_matrices<true>(words, values_ + index(false, line, k + within));
    }
  }

  // Four of K, for each of the lines that line_of(0) to line_of(kCount - 1) name.
  template <int kCount>
  PLAIT_DEVICE void load_lines(bool is_along_k, const auto& line_of, int k,
                               Floats<4> (&to)[kCount]) const {
    if (is_along_k) {
      PLAIT_UNROLL
      for (int i = 0; i < kCount; ++i) to[i] = widen(load<4>(values_ + index(true, line_of(i), k)));
    } else {
      PLAIT_UNROLL
      for (int i = 0; i < 4 * kCount; ++i) {
        to[i / 4].at[i % 4] = values_[index(false, line_of(i / 4), k + i % 4)];
      }
    }
  }

 private:
  static constexpr int kLinePitch = kStep + kColumnsOf<T>;
  static constexpr int kKPitch = Shape::kSide + kColumnsOf<T>;

  PLAIT_DEVICE static int index(bool is_along_k, int line, int k) {
    return is_along_k ? line * kLinePitch + k : k * kKPitch + line;
  }

  alignas(16) T values_[std::max(Shape::kSide * kLinePitch, kStep* kKPitch)];
};

template <class T, class Shape>
struct GeneralShared {
  SharedTile<T, Shape> a[Shape::kStages], b[Shape::kStages];
  Exit exits[kWarps];
};

// Adds one step to a warp's sums, which start at `row` and `column` of the tile.
template <class T, class Shape>
PLAIT_DEVICE void multiply_step(const MatmulJob& job, const SharedTile<T, Shape>& a,
                                const SharedTile<T, Shape>& b, int row, int column,
                                float (&sums)[Shape::kDown][Shape::kAcross][4]) {
  PLAIT_UNROLL
  for (int k = 0; k < SharedTile<T, Shape>::kStep; k += 16) {
    uint32_t left[Shape::kDown][4];
    PLAIT_UNROLL
    for (int i = 0; i < Shape::kDown; ++i)
      a.load_fragment(job.a.is_along_k, row + 16 * i, k, left[i]);
    PLAIT_UNROLL
    for (int j = 0; j < Shape::kAcross; j += 2) {
      uint32_t right[4];  // two operands
      b.load_fragment(job.b.is_along_k, (column + 8 * j) / 16 * 16, k, right);
      const bool is_second = Shape::kAcross == 1 && column % 16 != 0;
      PLAIT_UNROLL
      for (int i = 0; i < Shape::kDown; ++i) {
        mma(T{}, sums[i][j], left[i],
            {is_second ? right[1] : right[0], is_second ? right[3] : right[2]});
        if constexpr (Shape::kAcross > 1) mma(T{}, sums[i][j + 1], left[i], {right[1], right[3]});
      }
    }
  }
}

template <class Shape>
PLAIT_DEVICE void multiply_step(const MatmulJob& job, const SharedTile<float, Shape>& a,
                                const SharedTile<float, Shape>& b, int row, int column,
                                float (&sums)[Shape::kDown][Shape::kAcross][4]) {
  const auto row_of = [&](int i) { return row + 8 * i + lane_index() / 4; };
  for (int k = 0; k < SharedTile<float, Shape>::kStep; k += 4) {
    Floats<4> left[2 * Shape::kDown];
    a.load_lines(job.a.is_along_k, row_of, k, left);
    constexpr int kAtOnce = Shape::kAcross < 4 ? Shape::kAcross : 4;
    PLAIT_UNROLL
    for (int first = 0; first < Shape::kAcross; first += kAtOnce) {
      Floats<4> right[2 * kAtOnce];
      b.load_lines(
          job.b.is_along_k,
          [&](int j) { return column + (first + j / 2) * 8 + lane_index() % 4 * 2 + j % 2; }, k,
          right);
      PLAIT_UNROLL
      for (int i = 0; i < 2 * Shape::kDown; ++i) {
        PLAIT_UNROLL
        for (int j = 0; j < 2 * kAtOnce; ++j) {
          accumulate(sums[i / 2][first + j / 2][i % 2 * 2 + j % 2], left[i], right[j]);
        }
      }
    }
  }
}

// One block for each task.
template <class T, class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    general_matmul_kernel(const __grid_constant__ MatmulJob job) {
  constexpr int kStep = SharedTile<T, Shape>::kStep;
  let_next_kernel_start();
  auto& memory = shared<GeneralShared<T, Shape>>();
  const Task<Shape::kSide, Shape::kSide> task(job, block_index());
  const int64_t first_k = task.first_chunk * job.chunk;
  const int steps = static_cast<int>(
      core::divide_up(core::min(task.end_chunk * job.chunk, job.depth) - first_k, kStep));
  const auto start_copies = [&](int step) {
    if (step < steps) {
      const int64_t k = first_k + int64_t{step} * kStep;
      memory.a[step % Shape::kStages].start_copy(job.a, task.row, k, job.depth);
      memory.b[step % Shape::kStages].start_copy(job.b, task.column, k, job.depth);
    }
    commit_copies();
  };
  for (int step = 0; step < Shape::kStages - 1; ++step) start_copies(step);

  const int row = warp_index() / Shape::kWarpsAcross * Shape::kDown * 16;
  const int column = warp_index() % Shape::kWarpsAcross * Shape::kAcross * 8;
  const bool has_work = task.row + row < job.a.lines && task.column + column < job.b.lines;
  float totals[Shape::kDown][Shape::kAcross][4] = {};
  for (int chunk = task.first_chunk, step = 0; chunk < task.end_chunk; ++chunk) {
    float sums[Shape::kDown][Shape::kAcross][4] = {};
    for (const int end = static_cast<int>(core::min(step + job.chunk / kStep, steps)); step < end;
         ++step) {
      await_copies<Shape::kStages - 2>();
      __syncthreads();
      start_copies(step + Shape::kStages - 1);
      const int stage = step % Shape::kStages;
      if (has_work) multiply_step(job, memory.a[stage], memory.b[stage], row, column, sums);
    }
    PLAIT_UNROLL
    for (int i = 0; i < Shape::kDown; ++i) {
      add_sums(totals[i], sums[i]);
      if (job.partial == nullptr && chunk + 1 < task.end_chunk) continue;
      store_sums(job, task.row + row + 16 * i, task.column + column, chunk, totals[i],
                 memory.exits[warp_index()]);
      PLAIT_UNROLL
      for (auto& tile : totals[i]) tile[0] = tile[1] = tile[2] = tile[3] = 0;
    }
  }
}

}  // namespace plait::cuda
