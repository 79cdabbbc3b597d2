// The link profile's puts and gets.
#pragma once

#include "cuda/device/pack.h"
#include "cuda/device/threads.h"
#include "cuda/peers.h"

namespace plait::cuda {

struct LinkJob {
  LinkCopy copy;
  int64_t* cycles;  // one for each block, then the cycles in kCalibrationNanoseconds
};

// A multiprocessor's clock changes with its load and heat, so its rate is measured.
inline constexpr int64_t kCalibrationNanoseconds = 5'000'000;

// Asynchronous copies pass the first-level cache by, so every repeat crosses the link. A thread
// reads back only what it staged itself.
static __global__ void link_kernel(const __grid_constant__ LinkJob job) {
  const LinkCopy& copy = job.copy;
  const std::byte* const from = copy.from + block_index() * copy.stride;
  std::byte* const to = copy.to + block_index() * copy.stride;
  __syncthreads();
  const int64_t start = cycles_now();
  for (int64_t repeat = 0; repeat < copy.count; ++repeat) {
    for (int64_t done = 0; done < copy.bytes; done += copy.staging_bytes) {
      const int64_t bytes = core::min(copy.staging_bytes, copy.bytes - done);
      for (int64_t at = thread_index() * 16; at < bytes; at += kThreads * 16)
        copy_async(shared_memory() + at, from + done + at, 16);
      commit_copies();
      await_copies<0>();
      for (int64_t at = thread_index() * 16; at < bytes; at += kThreads * 16) {
        *reinterpret_cast<uint4*>(to + done + at) =
            *reinterpret_cast<const uint4*>(shared_memory() + at);
      }
    }
    fence_for_peers();
    __syncthreads();
  }
  if (thread_index() != 0) return;
  job.cycles[block_index()] = cycles_now() - start;
  if (block_index() != 0) return;
  const int64_t first_cycle = cycles_now();
  for (const int64_t end = nanoseconds_now() + kCalibrationNanoseconds; nanoseconds_now() < end;) {
  }
  job.cycles[copy.blocks] = cycles_now() - first_cycle;
}

}  // namespace plait::cuda
