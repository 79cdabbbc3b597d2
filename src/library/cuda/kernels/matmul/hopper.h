// The 16-bit matmul for sm_90. One thread has TMA fill a ring of shared tiles, and
// groups of four warps multiply them with `wgmma`. A block stays for all its tasks, so that the
// next one's copies run while this one's results leave.
#pragma once

#include "cuda/kernels/matmul/job.h"

namespace plait::cuda {

// Tiles are made of boxes of 64 lines by 64 of K, whose 128-byte rows TMA swizzles.
inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kBox * 2;

template <int kGroupCount, int kColumnCount, int kStageCount>
struct HopperShape {
  static constexpr int kGroups = kGroupCount;  // of four warps, for 64 rows each
  static constexpr int kRows = kBox * kGroups;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kBlockThreads = (kGroups + 1) * 4 * kWarp;
  // The widest has no registers left for a second set of sums, so it takes only one chunk.
  static constexpr bool kHasTotals = kColumns <= 128;
};
using WideHopperShape = HopperShape<2, 256, 4>;
using SquareHopperShape = HopperShape<2, 128, 6>;
using SmallHopperShape = HopperShape<1, 64, 12>;

// The lines that one copy brings. Leaving out those beyond a short operand spoils only unused sums.
PLAIT_INLINE int box_lines(const Operand& operand, int tile_lines) {
  return operand.is_along_k ? static_cast<int>(core::min(operand.lines, tile_lines)) : kBox;
}

struct HopperJob {
  CUtensorMap a, b;
  MatmulJob matmul;
  int tasks;
};

template <class Shape>
struct HopperShared {
  struct Stage {
    std::byte a[Shape::kRows / kBox][kBoxBytes];
    std::byte b[Shape::kColumns / kBox][kBoxBytes];
  };

  Stage stages[Shape::kStages];
  Exit exits[4 * Shape::kGroups];
  uint64_t filled[Shape::kStages], emptied[Shape::kStages];  // barriers
};

// A place in the ring, and the parity of the lap.
template <int kStages>
struct RingPlace {
  PLAIT_DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;
};

template <bool kAlongK, int kBoxes>
PLAIT_DEVICE void copy_tile(std::byte (&to)[kBoxes][kBoxBytes], const CUtensorMap& map, int line,
                            int k, uint64_t* barrier) {
  if constexpr (kAlongK) {
    copy_box(to, &map, k, line, barrier);
  } else {
    PLAIT_UNROLL
    for (int box = 0; box < kBoxes; ++box) copy_box(to[box], &map, line + box * kBox, k, barrier);
  }
}

template <class Shape, bool kAAlongK, bool kBAlongK>
PLAIT_DEVICE void fill_ring(const HopperJob& hopper, HopperShared<Shape>& memory) {
  const MatmulJob& job = hopper.matmul;
  const int lines = (kAAlongK ? box_lines(job.a, Shape::kRows) : Shape::kRows) +
                    (kBAlongK ? box_lines(job.b, Shape::kColumns) : Shape::kColumns);
  RingPlace<Shape::kStages> place;
  for (int index = block_index(); index < hopper.tasks; index += static_cast<int>(gridDim.x)) {
    const Task<Shape::kRows, Shape::kColumns> task(job, index);
    const int end = static_cast<int>(core::min(task.end_chunk * job.chunk, job.depth));
    for (int k = static_cast<int>(task.first_chunk * job.chunk); k < end; k += kBox) {
      await_barrier(&memory.emptied[place.stage], place.parity ^ 1);
      uint64_t* const filled = &memory.filled[place.stage];
      arrive_expecting(filled, lines * kBox * 2);
      copy_tile<kAAlongK>(memory.stages[place.stage].a, hopper.a, task.row, k, filled);
      copy_tile<kBAlongK>(memory.stages[place.stage].b, hopper.b, task.column, k, filled);
      place.advance();
    }
  }
}

// Tells `wgmma` where sixteen of K lie, from `k` on: see "Matrix Descriptor Format" in the PTX
// manual.
template <bool kAlongK>
PLAIT_DEVICE uint64_t describe_boxes(const void* boxes, int k) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kNextEightRows = uint64_t{8 * 128 / 16} << 32;
  constexpr uint64_t kNextBox = uint64_t{kBoxBytes / 16} << 16;  // unused along K
  return kSwizzle128 | kNextEightRows | kNextBox |
         (shared_address(boxes) + k * (kAlongK ? 2 : 128)) % (1 << 18) / 16;
}

// One step's products are in flight while the next step's are issued.
template <class T, class Shape, bool kAAlongK, bool kBAlongK>
PLAIT_DEVICE void multiply_chunk(HopperShared<Shape>& memory, int steps,
                                 RingPlace<Shape::kStages>& place,
                                 float (&sums)[Shape::kColumns / 8][4]) {
  const auto release = [&](int stage) {
    if (lane_index() == 0) arrive(&memory.emptied[stage]);
  };
  int previous = 0;
  for (int step = 0; step < steps; ++step) {
    await_barrier(&memory.filled[place.stage], place.parity);
    const auto& stage = memory.stages[place.stage];
    begin_wgmma(sums);
    PLAIT_UNROLL
    for (int k = 0; k < kBox; k += 16) {
      wgmma<!kAAlongK, !kBAlongK>(T{}, sums, describe_boxes<kAAlongK>(stage.a[warp_index() / 4], k),
                                  describe_boxes<kBAlongK>(stage.b, k), step > 0 || k > 0);
    }
    commit_wgmma();
    await_wgmma<1>(sums);
    if (step > 0) release(previous);
    previous = place.stage;
    place.advance();
  }
  await_wgmma<0>(sums);
  release(previous);
}

template <class T, class Shape, bool kAAlongK, bool kBAlongK>
PLAIT_DEVICE void drain_ring(const HopperJob& hopper, HopperShared<Shape>& memory) {
  const MatmulJob& job = hopper.matmul;
  RingPlace<Shape::kStages> place;
  float sums[Shape::kColumns / 8][4] = {};
  for (int index = block_index(); index < hopper.tasks; index += static_cast<int>(gridDim.x)) {
    const Task<Shape::kRows, Shape::kColumns> task(job, index);
    float totals[Shape::kColumns / 8][4] = {};
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
      const int64_t depth = core::min(job.depth - chunk * job.chunk, job.chunk);
      multiply_chunk<T, Shape, kAAlongK, kBAlongK>(
          memory, static_cast<int>(core::divide_up(depth, kBox)), place, sums);
      if (Shape::kHasTotals && job.partial == nullptr) {
        if (chunk + 1 < task.end_chunk) {
          add_sums(totals, sums);
          continue;
        }
        add_sums(sums, totals);
      }
      store_sums(job, task.row + 16 * warp_index(), task.column, chunk, sums,
                 memory.exits[warp_index()]);
    }
  }
}

template <class T, class Shape, bool kAAlongK, bool kBAlongK>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    hopper_matmul_kernel([[maybe_unused]] const __grid_constant__ HopperJob job) {
#if PLAIT_HAS_HOPPER_INSTRUCTIONS
  constexpr int kMultiplyingWarps = 4 * Shape::kGroups;
  let_next_kernel_start();
  auto& memory = shared<HopperShared<Shape>>();
  if (thread_index() < Shape::kStages) {
    init_barrier(&memory.filled[thread_index()], 1);
    init_barrier(&memory.emptied[thread_index()], kMultiplyingWarps);
  }
  __syncthreads();
  if (warp_index() < kMultiplyingWarps) {
    if constexpr (Shape::kGroups > 1) grow_registers<232>();
    drain_ring<T, Shape, kAAlongK, kBAlongK>(job, memory);
  } else {
    if constexpr (Shape::kGroups > 1) shrink_registers<40>();
    if (thread_index() == kMultiplyingWarps * kWarp)
      fill_ring<Shape, kAAlongK, kBAlongK>(job, memory);
  }
#endif
}

}  // namespace plait::cuda
