// Where a thread stands in its warp, block and grid, and sums across them.
#pragma once

#include "cuda/device/ptx.h"
#include "cuda/jobs.h"

namespace plait::cuda {

PLAIT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
PLAIT_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
PLAIT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }
PLAIT_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }
// Where a warp has one chunk of a row: the first column of this lane's pack.
PLAIT_DEVICE int lane_column() { return lane_index() * kPack; }

// A kernel that is launched with Start::kEarly calls this before it touches memory.
PLAIT_DEVICE void await_turn() {
  await_earlier_kernels();
  let_next_kernel_start();
}

template <class Layout>
PLAIT_DEVICE Layout& shared() {
  return *reinterpret_cast<Layout*>(shared_memory());
}

// Calls body(item) for this thread's share of [0, items), whatever the size of the grid.
template <class Body>
PLAIT_DEVICE void for_each_item(int64_t items, const Body& body) {
  for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items;
       item += int64_t{gridDim.x} * blockDim.x) {
    body(item);
  }
}

// Calls body(column) for this thread's packs of a row that its block has alone. A thread meets the
// same ones each time, so it can read back what it wrote with no barrier.
template <class Body>
PLAIT_DEVICE void for_each_column(int64_t width, const Body& body) {
  for (int64_t column = thread_index() * kPack; column < width; column += kThreads * kPack) {
    body(column);
  }
}

inline constexpr unsigned kWholeWarp = 0xffffffff;

PLAIT_DEVICE float from_lane(float value, int64_t lane) {
  return __shfl_sync(kWholeWarp, value, static_cast<int>(lane), kWarp);
}

// Every lane of each group of kLanes gets the group's sum, with the same bits.
template <int kLanes = kWarp>
PLAIT_DEVICE float sum_lanes(float value) {
  PLAIT_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

// Every thread gets the block's sum. `slots` is shared, and free again after the next barrier.
PLAIT_DEVICE float sum_block(float value, float (&slots)[kWarps]) {
  value = sum_lanes(value);
  if (lane_index() == 0) slots[warp_index()] = value;
  __syncthreads();
  float total = 0;
  for (const float part : slots) total += part;
  return total;
}

}  // namespace plait::cuda
