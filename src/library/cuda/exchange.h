// One collective's use of the peers: their slots, and a second stream on which data moves while the
// caller's stream multiplies. Events tie the two together, so all of it can be captured in a graph.
#pragma once

#include "cuda/peer_jobs.h"
#include "cuda/queue.h"

namespace plait::cuda {

// What lasts from call to call.
struct Connection {
  [[nodiscard]] std::byte* slot(int rank, int64_t index) const {
    return reinterpret_cast<std::byte*>(barrier.states[rank] + 1) + index * kSlotBytes;
  }

  int device = 0;
  BarrierJob barrier{};
  cudaStream_t side_stream = nullptr;
  cudaEvent_t handover = nullptr;
  std::array<cudaEvent_t, kSumSlots> met{};
};

void run_collective(const core::CollectiveCall& call, const Connection& connection, uint64_t digest,
                    const core::Context& context);

}  // namespace plait::cuda
