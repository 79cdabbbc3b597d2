// The mix, done by the blocks that made the projection, so that the streams cross memory only once.
//
// A token's pre needs the partial sums of all its chunks, and those belong to a set of blocks on
// different multiprocessors. Each block writes its sums to a mailbox in global memory, keeps its
// columns in shared memory, and goes on. Two tiles later it reads the others' sums, which by then
// need no wait, and mixes its own columns.
//
// A message is one value and its step's number in eight bytes, so it needs no fence and no flag.
#pragma once

#include "cuda/kernels/gates.h"
#include "cuda/kernels/tile.h"

namespace plait::cuda {

inline constexpr int kMixLag = 2;
inline constexpr int kMostFusedChunks = 32;
// For each tile: the sums of squares, and the four rows of pre.
inline constexpr int kMessages = (1 + kGroupStreams) * kTileTokens;
// A block that posts step s has read everyone's s - kMixLag, so all have read s - 2 * kMixLag.
inline constexpr int kMailboxSteps = 2 * kMixLag;

PLAIT_INLINE int64_t mailbox_messages(int64_t block_sets, int64_t chunks) {
  return block_sets * kMailboxSteps * chunks * kMessages;
}

template <class T>
class FusedMix {
 public:
  struct Shared {
    Pack<T> kept[kMixLag][kGroupStreams][kThreads];
    float sums[2][kMostFusedChunks * kMessages];
  };

  PLAIT_DEVICE FusedMix(const PreJob& job, int block_set, int chunk, const LaneCoords& coords,
                        Shared& shared)
      : job_(job),
        coords_(coords),
        shared_(shared),
        chunk_(chunk),
        count_(job.sums.parts * kMessages),
        mailbox_(job.mailbox + mailbox_messages(block_set, job.sums.parts)),
        affine_(job.gates, job.extent.streams, job.mailbox == nullptr ? 0 : coords.quarter) {}

  // Thread k posts entry k of the block's sums.
  PLAIT_DEVICE void post(int step, float sum) const {
    if (thread_index() >= kMessages) return;
    store_relaxed(slot(step) + chunk_ * kMessages + thread_index(),
                  uint64_t{stamp(step)} << 32 | __float_as_uint(sum));
  }

  PLAIT_DEVICE void keep(int step, const Pack<T> (&streams)[kGroupStreams]) const {
    PLAIT_UNROLL
    for (int i = 0; i < kGroupStreams; ++i) {
      shared_.kept[step % kMixLag][i][thread_index()] = streams[i];
    }
  }

  // Starts reading the block set's messages. `collect` waits for them, and a barrier later `mix`
  // uses them.
  PLAIT_DEVICE void peek(int step) {
    for_each_message([&](int k, int index) { messages_[k] = load_relaxed(slot(step) + index); });
  }

  PLAIT_DEVICE void collect(int step) {
    for_each_message([&](int k, int index) {
      while (messages_[k] >> 32 != stamp(step)) messages_[k] = load_relaxed(slot(step) + index);
      shared_.sums[step % 2][index] = __uint_as_float(static_cast<uint32_t>(messages_[k]));
    });
  }

  // A token's four lanes work out one of its weights each.
  PLAIT_DEVICE void mix(int step, int64_t token) const {
    const float* const squares = shared_.sums[step % 2] + coords_.token;
    const Projection projection =
        total_parts(job_, squares, squares + (1 + coords_.quarter) * kTileTokens, kMessages);
    const float own = pre_gate(affine_(projection.value), job_.gates.variant);
    const Floats<> u = mix_streams(
        stream_count<kGroupStreams>(0),
        [&](int64_t i) { return __shfl_sync(kWholeWarp, own, static_cast<int>(i), 4); },
        [&](int64_t i) { return shared_.kept[step % kMixLag][i][thread_index()]; });
    if (token < job_.extent.tokens && coords_.column < job_.extent.width) {
      store(job_.u.at<T>(token, 0, coords_.column), narrow<T>(u));
    }
  }

 private:
  static constexpr int kMessagesPerThread = kMostFusedChunks * kMessages / kThreads;

  PLAIT_DEVICE static uint32_t stamp(int step) { return step + 1; }  // the mailbox starts as zeros

  [[nodiscard]] PLAIT_DEVICE uint64_t* slot(int step) const {
    return mailbox_ + step % kMailboxSteps * count_;
  }

  template <class Body>
  PLAIT_DEVICE void for_each_message(const Body& body) const {
    PLAIT_UNROLL
    for (int k = 0; k < kMessagesPerThread; ++k) {
      if (const int index = k * kThreads + thread_index(); index < count_) body(k, index);
    }
  }

  const PreJob& job_;
  const LaneCoords& coords_;
  Shared& shared_;
  int chunk_;
  int count_;
  uint64_t* mailbox_;
  Affine affine_;
  uint64_t messages_[kMessagesPerThread] = {};
};

}  // namespace plait::cuda
