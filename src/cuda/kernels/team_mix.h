// The mix, done by the blocks that made the projection, so that the streams cross memory only once.
//
// A token's pre needs the sums of all its chunks, which a team of blocks on different
// multiprocessors holds. Each block posts its sums in a mailbox, keeps its columns in shared
// memory, and goes on. Two tiles later the others' sums have long arrived, and it mixes its own
// columns.
//
// A letter is one value and its step's number in eight bytes, so it needs no fence and no flag.
#pragma once

#include "cuda/kernels/gates.h"
#include "cuda/kernels/tile.h"

namespace plait::cuda {

inline constexpr int kMixLag = 2;
inline constexpr int kMostTeamChunks = 32;
// For each tile: the sums of squares, and the four rows of pre.
inline constexpr int kLetters = (1 + kGroupStreams) * kTileTokens;
// A block that posts step s has read everyone's s - kMixLag, so all have read s - 2 * kMixLag.
inline constexpr int kMailboxSteps = 2 * kMixLag;

PLAIT_INLINE int64_t mailbox_letters(int64_t teams, int64_t chunks) {
  return teams * kMailboxSteps * chunks * kLetters;
}

template <class T>
class TeamMix {
 public:
  struct Shared {
    Pack<T> kept[kMixLag][kGroupStreams][kThreads];
    float sums[2][kMostTeamChunks * kLetters];
  };

  PLAIT_DEVICE TeamMix(const PreJob& job, int team, int chunk, const Seat& seat, Shared& shared)
      : job_(job),
        seat_(seat),
        shared_(shared),
        chunk_(chunk),
        count_(job.sums.parts * kLetters),
        mailbox_(job.mailbox + mailbox_letters(team, job.sums.parts)),
        affine_(job.gates, job.extent.streams, job.mailbox == nullptr ? 0 : seat.quarter) {}

  // Thread k posts entry k of the block's sums.
  PLAIT_DEVICE void post(int step, float sum) const {
    if (thread_index() >= kLetters) return;
    store_relaxed(slot(step) + chunk_ * kLetters + thread_index(),
                  uint64_t{stamp(step)} << 32 | __float_as_uint(sum));
  }

  PLAIT_DEVICE void keep(int step, const Pack<T> (&streams)[kGroupStreams]) const {
    PLAIT_UNROLL
    for (int i = 0; i < kGroupStreams; ++i) {
      shared_.kept[step % kMixLag][i][thread_index()] = streams[i];
    }
  }

  // Starts reading the team's letters. `collect` waits for them, and a barrier later `mix` uses
  // them.
  PLAIT_DEVICE void peek(int step) {
    for_each_letter([&](int k, int index) { letters_[k] = load_relaxed(slot(step) + index); });
  }

  PLAIT_DEVICE void collect(int step) {
    for_each_letter([&](int k, int index) {
      while (letters_[k] >> 32 != stamp(step)) letters_[k] = load_relaxed(slot(step) + index);
      shared_.sums[step % 2][index] = __uint_as_float(static_cast<uint32_t>(letters_[k]));
    });
  }

  // A token's four lanes work out one of its weights each.
  PLAIT_DEVICE void mix(int step, int64_t token) const {
    const float* const squares = shared_.sums[step % 2] + seat_.token;
    const Projection projection =
        total_parts(job_, squares, squares + (1 + seat_.quarter) * kTileTokens, kLetters);
    const float own = pre_gate(affine_(projection.value), job_.gates.variant);
    const Floats<> u = mix_streams(
        stream_count<kGroupStreams>(0),
        [&](int64_t i) { return __shfl_sync(kWholeWarp, own, static_cast<int>(i), 4); },
        [&](int64_t i) { return shared_.kept[step % kMixLag][i][thread_index()]; });
    if (token < job_.extent.tokens && seat_.column < job_.extent.width) {
      store(job_.u.at<T>(token, 0, seat_.column), narrow<T>(u));
    }
  }

 private:
  static constexpr int kLettersPerThread = kMostTeamChunks * kLetters / kThreads;

  PLAIT_DEVICE static uint32_t stamp(int step) { return step + 1; }  // the mailbox starts as zeros

  [[nodiscard]] PLAIT_DEVICE uint64_t* slot(int step) const {
    return mailbox_ + step % kMailboxSteps * count_;
  }

  template <class Body>
  PLAIT_DEVICE void for_each_letter(const Body& body) const {
    PLAIT_UNROLL
    for (int k = 0; k < kLettersPerThread; ++k) {
      if (const int index = k * kThreads + thread_index(); index < count_) body(k, index);
    }
  }

  const PreJob& job_;
  const Seat& seat_;
  Shared& shared_;
  int chunk_;
  int count_;
  uint64_t* mailbox_;
  Affine affine_;
  uint64_t letters_[kLettersPerThread] = {};
};

}  // namespace plait::cuda
