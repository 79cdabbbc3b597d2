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

  PLAIT_DEVICE static int index(bool is_along_k, int line, int k) {
    return is_along_k ? line * kLinePitch + k : k * kKPitch + line;
  }

  PLAIT_DEVICE T* data() { return values_; }

  // Sixteen lines by sixteen of K, as `mma` takes its left operand, or else two right ones.
  template <bool kIsAlongK, bool kIsLeft>
  PLAIT_DEVICE void load_fragment(int line, int k, uint32_t (&words)[4]) const {
    const int within = lane_index() % 8;
    const int low = lane_index() / 8 % 2 * 8, high = lane_index() / 16 * 8;
    const int own = index(kIsAlongK, (kIsLeft ? low : high) + (kIsAlongK ? within : 0),
                          (kIsLeft ? high : low) + (kIsAlongK ? 0 : within));
    load_matrices<!kIsAlongK>(words, values_ + own + index(kIsAlongK, line, k));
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

  alignas(16) T values_[std::max(Shape::kSide * kLinePitch, kStep* kKPitch)];
};

// A thread's share in copying an operand, one step of K after another. It takes a few runs of 16
// bytes, whose places and lengths are worked out once. Beyond the operand's ends a tile is zero.
template <class T, class Shape>
class TileCopier {
 public:
  using Tile = SharedTile<T, Shape>;

  PLAIT_DEVICE TileCopier(const Operand& from, int64_t first_line, int64_t first_k) {
    const Place own = place_of(from, 0);
    const int64_t line = first_line + own.line, k = first_k + own.k;
    next_ = reinterpret_cast<const T*>(from.data) +
            (from.is_along_k ? line * from.stride + k : k * from.stride + line);
    index_ = Tile::index(from.is_along_k, own.line, own.k);
    PLAIT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int64_t lines_left = from.lines - first_line - place_of(from, run).line;
      const int64_t count = from.is_along_k ? kRun : core::min(lines_left, kRun);
      bytes_[run] = lines_left > 0 ? static_cast<int>(count * sizeof(T)) : 0;
    }
  }

  // For the last step, if the operand ends within it.
  PLAIT_DEVICE void cut_k_to(const Operand& from, int depth) {
    PLAIT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int k_left = depth - place_of(from, run).k;
      if (k_left <= 0) bytes_[run] = 0;
      if (from.is_along_k && bytes_[run] > 0 && k_left < kRun) bytes_[run] = k_left * sizeof(T);
    }
  }

  PLAIT_DEVICE void start_step(const Operand& from, Tile& to) {
    const int rows = kThreads * kRun / (from.is_along_k ? Tile::kStep : Shape::kSide);
    const int gap = from.is_along_k ? Tile::index(true, rows, 0) : Tile::index(false, 0, rows);
    PLAIT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      copy_async(to.data() + index_ + run * gap, next_ + run * rows * from.stride, bytes_[run]);
    }
    next_ += Tile::kStep * (from.is_along_k ? 1 : from.stride);
  }

 private:
  static constexpr int kRun = kColumnsOf<T>;
  static constexpr int kRuns = Shape::kSide * Tile::kStep / kRun / kThreads;

  struct Place {
    int line, k;
  };

  PLAIT_DEVICE static Place place_of(const Operand& from, int run) {
    const int start = (run * kThreads + thread_index()) * kRun;
    return from.is_along_k ? Place{start / Tile::kStep, start % Tile::kStep}
                           : Place{start % Shape::kSide, start / Shape::kSide};
  }

  const T* next_;  // never read where a run has no bytes
  int index_;
  int bytes_[kRuns];
};

template <class T, class Shape>
struct GeneralShared {
  SharedTile<T, Shape> a[Shape::kStages], b[Shape::kStages];
  Exit exits[kWarps];
};

// Adds one step to a warp's sums, which start at `row` and `column` of the tile.
template <bool kAIsAlongK, bool kBIsAlongK, class T, class Shape>
PLAIT_DEVICE void multiply_fragments(const SharedTile<T, Shape>& a, const SharedTile<T, Shape>& b,
                                     int row, int column,
                                     float (&sums)[Shape::kDown][Shape::kAcross][4]) {
  PLAIT_UNROLL
  for (int k = 0; k < SharedTile<T, Shape>::kStep; k += 16) {
    uint32_t left[Shape::kDown][4];
    PLAIT_UNROLL
    for (int i = 0; i < Shape::kDown; ++i) {
      a.template load_fragment<kAIsAlongK, true>(row + 16 * i, k, left[i]);
    }
    PLAIT_UNROLL
    for (int j = 0; j < Shape::kAcross; j += 2) {
      uint32_t right[4];
      b.template load_fragment<kBIsAlongK, false>(column / 16 * 16 + 8 * j, k, right);
      const bool is_second = Shape::kAcross == 1 && column % 16 != 0;
      PLAIT_UNROLL
      for (int i = 0; i < Shape::kDown; ++i) {
        mma(T{}, sums[i][j], left[i],
            {is_second ? right[2] : right[0], is_second ? right[3] : right[1]});
        if constexpr (Shape::kAcross > 1) mma(T{}, sums[i][j + 1], left[i], {right[2], right[3]});
      }
    }
  }
}

// The layouts are tested once for a step, so that each load's address is a constant from the first.
template <class T, class Shape>
PLAIT_DEVICE void multiply_step(const MatmulJob& job, const SharedTile<T, Shape>& a,
                                const SharedTile<T, Shape>& b, int row, int column,
                                float (&sums)[Shape::kDown][Shape::kAcross][4]) {
  if (job.a.is_along_k) {
    job.b.is_along_k ? multiply_fragments<true, true>(a, b, row, column, sums)
                     : multiply_fragments<true, false>(a, b, row, column, sums);
  } else {
    job.b.is_along_k ? multiply_fragments<false, true>(a, b, row, column, sums)
                     : multiply_fragments<false, false>(a, b, row, column, sums);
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
  const int64_t depth = core::min(task.end_chunk * job.chunk, job.depth) - first_k;
  const int steps = static_cast<int>(core::divide_up(depth, kStep));
  const int whole_steps = static_cast<int>(depth / kStep);
  TileCopier<T, Shape> a(job.a, task.row, first_k), b(job.b, task.column, first_k);
  const auto start_copies = [&](int step, int stage) {
    if (step == whole_steps) {
      a.cut_k_to(job.a, static_cast<int>(depth % kStep));
      b.cut_k_to(job.b, static_cast<int>(depth % kStep));
    }
    if (step < steps) {
      a.start_step(job.a, memory.a[stage]);
      b.start_step(job.b, memory.b[stage]);
    }
    commit_copies();
  };
  for (int step = 0; step < Shape::kStages - 1; ++step) start_copies(step, step);

  const int row = warp_index() / Shape::kWarpsAcross * Shape::kDown * 16;
  const int column = warp_index() % Shape::kWarpsAcross * Shape::kAcross * 8;
  const bool has_work = task.row + row < job.a.lines && task.column + column < job.b.lines;
  float totals[Shape::kDown][Shape::kAcross][4] = {};
  int stage = Shape::kStages - 1;  // the one that was last read
  for (int chunk = task.first_chunk, step = 0; chunk < task.end_chunk; ++chunk) {
    float sums[Shape::kDown][Shape::kAcross][4] = {};
    for (const int end = static_cast<int>(core::min(step + job.chunk / kStep, steps)); step < end;
         ++step) {
      await_copies<Shape::kStages - 2>();
      __syncthreads();
      start_copies(step + Shape::kStages - 1, stage);
      stage = stage + 1 == Shape::kStages ? 0 : stage + 1;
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
