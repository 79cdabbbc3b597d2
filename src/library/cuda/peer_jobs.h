// What the kernels between GPUs are given, and the state of their barrier.
#pragma once

#include "cuda/jobs.h"
#include "cuda/peers.h"

namespace plait::cuda {

// The start of a rank's memory. Its slots follow.
struct alignas(256) RankBarrier {
  uint64_t arrived[kMostPeers];  // the latest barrier that each rank has come to
  uint64_t digests[2][kMostPeers];
  uint64_t barriers_passed;
  uint64_t has_failed;
};

enum class Failure : uint8_t { kNone, kTimedOut, kDisagreed, kGivenUp };

// In host memory, so that the host can use it without waiting for the GPU.
struct StatusFlags {
  uint64_t has_given_up;
  uint64_t failures[kMostPeers];  // with each rank
};

struct BarrierJob {
  RankBarrier* states[kMostPeers];
  StatusFlags* status;
  int rank, ranks;
  int64_t timeout_nanoseconds;
  uint64_t digest;
};

// Each source has rows of whole packs, `stride` values apart.
struct SumJob {
  const std::byte* sources[kMostPeers];
  int ranks;
  int64_t rows, columns, stride;
  Numbers bias, out;
  bool has_aligned_out;
};

}  // namespace plait::cuda
