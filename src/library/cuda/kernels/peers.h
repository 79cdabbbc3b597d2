// The kernels that reach into other GPUs' memory.
#pragma once

#include "cuda/device/pack.h"
#include "cuda/device/threads.h"
#include "cuda/peer_jobs.h"

namespace plait::cuda {

// Returns why it gave up, or kNone.
PLAIT_DEVICE Failure await_peer(const BarrierJob& job, const uint64_t* arrived, uint64_t barrier) {
  constexpr int64_t kQuietNanoseconds = 1'000'000;  // the host's memory is slow to read
  const int64_t start = nanoseconds_now();
  while (load_acquire_from_peer(arrived) < barrier) {
    const int64_t waited = nanoseconds_now() - start;
    if (waited > job.timeout_nanoseconds) return Failure::kTimedOut;
    if (waited > kQuietNanoseconds && load_acquire_from_peer(&job.status->has_given_up) != 0)
      return Failure::kGivenUp;
  }
  return Failure::kNone;
}

// One warp, with a lane for each rank. A peer can be one barrier ahead and no more, so two digests
// for each are enough.
static __global__ void barrier_kernel(const __grid_constant__ BarrierJob job) {
  RankBarrier& own = *job.states[job.rank];
  const int peer = lane_index();
  const uint64_t barrier = own.barriers_passed + 1;
  const bool takes_part = peer < job.ranks && own.has_failed == 0;
  if (takes_part) {
    RankBarrier& theirs = *job.states[peer];
    store_release_to_peer(&theirs.digests[barrier % 2][job.rank], job.digest);
    store_release_to_peer(&theirs.arrived[job.rank], barrier);
  }
  __syncwarp();
  if (peer == 0) own.barriers_passed = barrier;
  if (!takes_part) return;
  Failure failure = await_peer(job, &own.arrived[peer], barrier);
  if (failure == Failure::kNone &&
      load_acquire_from_peer(&own.digests[barrier % 2][peer]) != job.digest)
    failure = Failure::kDisagreed;
  if (failure == Failure::kNone) return;
  store_release_to_peer(&own.has_failed, 1);
  store_release_to_peer(&job.status->failures[peer], static_cast<uint64_t>(failure));
}

// The tree that the CPU sums in: neighbours first, then neighbouring pairs, and so on.
template <class T, int kSpan, int kFirst = 0>
PLAIT_DEVICE Floats<> sum_ranks(const SumJob& job, int64_t offset) {
  if constexpr (kSpan == 1) {
    return widen(load(reinterpret_cast<const T*>(job.sources[kFirst]) + offset));
  } else {
    Floats<> sum = sum_ranks<T, kSpan / 2, kFirst>(job, offset);
    if (kFirst + kSpan / 2 < job.ranks)
      accumulate(sum, 1, sum_ranks<T, kSpan / 2, kFirst + kSpan / 2>(job, offset));
    return sum;
  }
}

template <class T>
__global__ void sum_kernel(const __grid_constant__ SumJob job) {
  const int64_t packs = core::divide_up(job.columns, kPack);
  for_each_item(job.rows * packs, [&](int64_t item) {
    const int64_t row = item / packs;
    const int64_t column = (item - row * packs) * kPack;
    Floats<> sum = sum_ranks<T, kMostPeers>(job, row * job.stride + column);
    PLAIT_UNROLL
    for (int k = 0; k < kPack; ++k) {
      if (job.bias && column + k < job.columns) sum.at[k] += get(job.bias, 0, column + k);
    }
    if (job.has_aligned_out && column + kPack <= job.columns) {
      write(Rows{job.out.data, job.out.dtype, job.out.token_stride, 0}, row, 0, column, sum);
      return;
    }
    PLAIT_UNROLL
    for (int k = 0; k < kPack; ++k) {
      if (column + k < job.columns) put(job.out, row, column + k, 0, sum.at[k]);
    }
  });
}

}  // namespace plait::cuda
