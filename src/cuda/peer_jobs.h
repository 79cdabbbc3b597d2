// What the kernels between GPUs are given, and the memory in which ranks meet.
#pragma once

#include "cuda/jobs.h"
#include "cuda/peers.h"

namespace plait::cuda {

// The start of a rank's memory. Its slots follow.
struct alignas(256) Desk {
  uint64_t arrived[kMostPeers];  // the latest meeting that each rank has come to
  uint64_t cards[2][kMostPeers];
  uint64_t meetings;
  uint64_t has_failed;
};

enum class Trouble : uint8_t { kNone, kTimedOut, kDisagreed, kGivenUp };

// In host memory, so that the host can use it without waiting for the GPU.
struct Board {
  uint64_t has_given_up;
  uint64_t troubles[kMostPeers];  // with each rank
};

struct MeetJob {
  Desk* desks[kMostPeers];
  Board* board;
  int rank, ranks;
  int64_t timeout_nanoseconds;
  uint64_t card;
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
