// The tiles that a block of the projection has in shared memory: some on their way, the one that it
// projects, and some that wait for their mix.
//
// Memory is met in rows. A warp has one token and a lane one pack, so that each access is to
// adjacent bytes. Only the tensor cores read a tile another way, after a barrier.
#pragma once

#include "cuda/kernels/tile.h"

namespace plait::cuda {

inline constexpr int kMostTilesAhead = 3;

template <class T>
struct TileSlot {
  struct Token {
    T streams[kGroupStreams][kChunk];
    std::byte y[kChunk * sizeof(float)];  // of any type
    std::byte padding[64];                // puts two tokens' fragments on different banks
  };

  Token tokens[kTileTokens];
};

// Copies one chunk of one row to shared memory, by a whole warp. After `columns` it is zero.
template <class T>
PLAIT_DEVICE void start_row_copy(void* to, const T* from, int columns) {
  const int own = lane_index() * kColumnsOf<T>;
  PLAIT_UNROLL
  for (int first = 0; first < kChunk; first += kWarp * kColumnsOf<T>) {
    copy_async(static_cast<T*>(to) + own + first, from + own + first,
               own + first < columns ? 16 : 0);
  }
}

template <class T>
class TileRing {
 public:
  // `chunk` and `first_stream` say which part of the tokens is this block's.
  PLAIT_DEVICE TileRing(const PreJob& job, const TileIterator& tiles, int chunk, int first_stream,
                        TileSlot<T>* slots)
      : job_(job),
        slots_(slots),
        x_(job.source, tiles, first_stream, int64_t{chunk} * kChunk),
        y_(job.first.y, tiles, 0, int64_t{chunk} * kChunk),
        tiles_left_(tiles.steps_with(warp_index(), job.extent.tokens)),
        streams_(static_cast<int>(job.extent.streams) - first_stream),
        columns_(static_cast<int>(core::min(job.extent.width - int64_t{chunk} * kChunk, kChunk))) {
    for (int step = 0; step < job.ring.ahead; ++step) start_copies(slots[step]);
  }

  // The tile of `age` steps ago.
  [[nodiscard]] PLAIT_DEVICE TileSlot<T>& tile(int age = 0) const {
    return slots_[current_ - age + (current_ < age ? job_.ring.slots() : 0)];
  }

  // Waits for this warp's token of the current tile.
  PLAIT_DEVICE void await() const {
    static_assert(kMostTilesAhead == 3);
    if (job_.ring.ahead == 1) await_copies<0>();
    if (job_.ring.ahead == 2) await_copies<1>();
    await_copies<2>();
    __syncwarp();
  }

  // Refills the oldest slot. It must follow the step's barrier, as other warps have read that slot.
  PLAIT_DEVICE void refill() { start_copies(tile(job_.ring.lag + 1)); }

  PLAIT_DEVICE void advance() { current_ = current_ + 1 == job_.ring.slots() ? 0 : current_ + 1; }

 private:
  // A token beyond the last is left as it is: nothing of it reaches another, or memory.
  PLAIT_DEVICE void start_copies(TileSlot<T>& slot) {
    if (tiles_left_-- > 0) {
      auto& own = slot.tokens[warp_index()];
      const T* row = x_.take<T>();
      PLAIT_UNROLL
      for (int i = 0; i < kGroupStreams; ++i, row += job_.source.stream_stride) {
        start_row_copy(own.streams[i], row, i < streams_ ? columns_ : 0);
      }
      if (job_.first.y.dtype == PLAIT_FP32) {
        start_row_copy(own.y, y_.take<float>(), columns_);
      } else if (job_.first.y) {
        start_row_copy(own.y, y_.take<core::Half>(), columns_);
      }
    }
    commit_copies();
  }

  const PreJob& job_;
  TileSlot<T>* slots_;
  RowIterator x_, y_;
  int tiles_left_, streams_, columns_;
  int current_ = 0;
};

}  // namespace plait::cuda
