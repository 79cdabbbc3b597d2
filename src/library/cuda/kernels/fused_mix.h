// The mix, done by the blocks that made the projection, so that the streams cross memory only once.
//
// A token's pre needs the partial sums of all its chunks, and those belong to a set of blocks on
// different multiprocessors. Each block writes its sums to a mailbox in global memory, keeps its
// columns in shared memory, and goes on. A few tiles later it reads the others' sums, which by then
// need no wait, and mixes its own columns.
//
// A message is one value and its step's number in eight bytes, so it needs no fence and no flag.
#pragma once

#include "cuda/kernels/gates.h"
#include "cuda/kernels/tile_ring.h"

namespace plait::cuda {

inline constexpr int kLongestMixLag = 3;
inline constexpr int kMostFusedChunks = 32;
// For each token and chunk: the sum of squares, the four rows of pre, and padding.
inline constexpr int kMessages = 1 + kGroupStreams;
inline constexpr int kMessagePitch = kWarp / kPartClasses;
// A block that posts step s has read everyone's s - lag, so all have read s - 2 * lag.
inline constexpr int kMailboxSteps = 8;
static_assert(kMailboxSteps >= 2 * kLongestMixLag);

// The mailbox is [block set][step][token][chunk][message].
inline constexpr int kTokenMessages = kMostFusedChunks * kMessagePitch;
inline constexpr int kSetMessages = kMailboxSteps * kTileTokens * kTokenMessages;

// A warp mixes one token. Each lane adds up one of its sums over one class of the chunks.
class FusedMix {
 public:
  PLAIT_DEVICE FusedMix(const PreJob& job, int block_set, int chunk)
      : job_(job),
        outgoing_(mailbox_of(job, block_set, thread_index() % kTileTokens) + chunk * kMessagePitch +
                  thread_index() / kTileTokens),
        incoming_(mailbox_of(job, block_set, warp_index()) + lane_index()),
        count_(entry() < kMessages
                   ? (job.sums.parts + kPartClasses - 1 - lane_index() / kMessagePitch) /
                         kPartClasses
                   : 0),
        affine_(job.gates, job.extent.streams,
                job.mailbox == nullptr ? 0 : (entry() + kGroupStreams - 1) % kGroupStreams) {}

  // Thread k posts entry k of the block's sums.
  PLAIT_DEVICE void post(int step, float sum) const {
    if (thread_index() >= kMessages * kTileTokens) return;
    store_relaxed(outgoing_ + offset_of(step), uint64_t{stamp(step)} << 32 | __float_as_uint(sum));
  }

  // Starts reading the messages for this warp's token.
  PLAIT_DEVICE void peek(int step) {
    const uint64_t* const own = incoming_ + offset_of(step);
    PLAIT_UNROLL
    for (int k = 0; k < kLaneMessages; ++k) {
      load_relaxed_if(k < count_, own + k * kWarp, messages_[k]);
    }
  }

  // Waits for the messages, and returns this lane's pack of u.
  template <class T>
  PLAIT_DEVICE Pack<T> mix(int step, const TileSlot<T>& tile) {
    while (!have_arrived(step)) peek(step);
    float sum = 0;
    PLAIT_UNROLL
    for (const uint64_t message : messages_) sum += __uint_as_float(static_cast<uint32_t>(message));
    sum += __shfl_xor_sync(kWholeWarp, sum, kMessagePitch);
    sum += __shfl_xor_sync(kWholeWarp, sum, 2 * kMessagePitch);
    const float factor = streams_inverse_rms(job_, from_lane(sum, 0));
    const float gate = pre_gate(affine_(sum * factor), job_.gates.variant);
    return narrow<T>(mix_streams(
        stream_count<kGroupStreams>(0), [&](int64_t i) { return from_lane(gate, 1 + i); },
        [&](int64_t i) { return load(tile.tokens[warp_index()].streams[i] + lane_column()); }));
  }

 private:
  static constexpr int kLaneMessages = kMostFusedChunks / kPartClasses;

  PLAIT_DEVICE static int entry() { return lane_index() % kMessagePitch; }
  PLAIT_DEVICE static uint32_t stamp(int step) { return step + 1; }  // the mailbox starts as zeros

  PLAIT_DEVICE static unsigned offset_of(unsigned step) {
    return step % kMailboxSteps * kTileTokens * kTokenMessages;
  }
  PLAIT_DEVICE static uint64_t* mailbox_of(const PreJob& job, int block_set, int token) {
    return job.mailbox + int64_t{block_set} * kSetMessages + token * kTokenMessages;
  }

  // An old message has a lower stamp.
  [[nodiscard]] PLAIT_DEVICE bool have_arrived(int step) const {
    uint32_t stamps = 0;
    PLAIT_UNROLL
    for (const uint64_t message : messages_) stamps += message >> 32;
    return stamps == count_ * stamp(step);
  }

  const PreJob& job_;
  uint64_t* outgoing_;
  const uint64_t* incoming_;
  int count_;  // of this lane's messages
  Affine affine_;
  uint64_t messages_[kLaneMessages] = {};
};

}  // namespace plait::cuda
