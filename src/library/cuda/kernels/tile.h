// What the kernels that hold a chunk of fn and walk through tiles of tokens have in common.
#pragma once

#include <algorithm>

#include "cuda/kernels/blend.h"

namespace plait::cuda {

inline constexpr int kRowTiles = kGroupRows / 8;
inline constexpr int kPostEntries = sizeof(PostWeights) / sizeof(float);

// As many block sets as fit on the GPU at once, with a multiprocessor for each block.
inline int block_sets_for(int64_t tokens, int64_t set_blocks, int multiprocessors) {
  return static_cast<int>(core::min(core::divide_up(tokens, kTileTokens),
                                    std::max<int64_t>(multiprocessors / set_blocks, 1)));
}

// The tensor cores give four lanes to each of eight tokens. Which columns a lane holds is ours to
// choose, so it holds one pack, and values go from memory to the cores with no shuffling.
struct LaneCoords {
  PLAIT_DEVICE explicit LaneCoords(int chunk) : column(int64_t{chunk} * kChunk + within_chunk) {}

  int token = lane_index() / 4;  // within the tile
  int quarter = lane_index() % 4;
  int within_chunk = (warp_index() * 4 + quarter) * kPack;
  int64_t column;
};

// The tiles that one block set takes: `first`, and every `stride`-th after it.
struct TileIterator {
  PLAIT_DEVICE TileIterator(int64_t tokens, int block_set, int block_sets)
      : first(block_set),
        stride(block_sets),
        steps(static_cast<int>(
            core::divide_up(core::divide_up(tokens, kTileTokens) - block_set, block_sets))) {}

  [[nodiscard]] PLAIT_DEVICE int64_t tile(int step) const { return first + int64_t{step} * stride; }
  [[nodiscard]] PLAIT_DEVICE int64_t first_token(int step) const {
    return tile(step) * kTileTokens;
  }

  // The steps in which the tile has this token: all, or all but the last.
  [[nodiscard]] PLAIT_DEVICE int steps_with(int token, int64_t tokens) const {
    return first_token(steps - 1) + token < tokens ? steps : steps - 1;
  }

  int first, stride, steps;
};

// An element of this warp's token in each of a block's tiles.
class RowIterator {
 public:
  PLAIT_DEVICE RowIterator(const Rows& rows, const TileIterator& tiles, int stream, int64_t column)
      : next_(rows.data + core::size_of(rows.dtype) *
                              ((tiles.first_token(0) + warp_index()) * rows.token_stride +
                               stream * rows.stream_stride + column)),
        step_(core::size_of(rows.dtype) * kTileTokens * tiles.stride * rows.token_stride) {}

  template <class T>
  PLAIT_DEVICE T* take() {
    next_ += step_;
    return reinterpret_cast<T*>(next_ - step_);
  }

 private:
  std::byte* next_;
  int64_t step_;
};

// Asks the L2 cache for one tile of one chunk of `streams` streams. Each thread takes a line or so.
PLAIT_DEVICE void prefetch_tile(const Rows& rows, const Extent& extent, int streams,
                                int64_t first_token, int chunk) {
  const int64_t token = first_token + warp_index();
  const int stream = lane_index() / 8;
  const int size = static_cast<int>(core::size_of(rows.dtype));
  const int offset = lane_index() % 8 * (size == 4 ? 32 : 64);
  const int64_t column = int64_t{chunk} * kChunk + offset;
  if (rows && token < extent.tokens && stream < streams && offset < kChunk &&
      column < extent.width) {
    prefetch_to_l2(rows.data +
                   (token * rows.token_stride + stream * rows.stream_stride + column) * size);
  }
}

// Brings the post's weights for each tile into shared memory: one thread fetches each, a step
// before it is shared and two before it is used, so that nobody waits for it.
class PostWeightsFeed {
 public:
  struct Shared {
    PostWeights weights[2][kTileTokens];
  };

  // A barrier must come between this and the first `of`.
  PLAIT_DEVICE PostWeightsFeed(const PostJob& job, const TileIterator& tiles, Shared& shared)
      : shared_(shared) {
    const int row = thread_index() % kPostEntries / kGroupStreams;
    const int column = thread_index() % kGroupStreams;
    const Numbers& numbers = row == 0 ? job.post : job.comb;
    const int64_t token = tiles.first_token(0) + thread_index() / kPostEntries;
    const int64_t apart = int64_t{tiles.stride} * kTileTokens;
    dtype_ = numbers.dtype;
    const int64_t halves = dtype_ == PLAIT_FP32 ? 2 : 1;
    next_ = reinterpret_cast<const uint16_t*>(numbers.data) +
            halves * (row == 0 ? numbers.offset(token, column, 0)
                               : numbers.offset(token, row - 1, column));
    step_ = halves * numbers.offset(apart, 0, 0);
    if (is_feeder() && numbers && token < job.extent.tokens) {
      left_ = static_cast<int>(core::divide_up(job.extent.tokens - token, apart));
    }
    fetch();
    advance(-1);
  }

  [[nodiscard]] PLAIT_DEVICE const PostWeights& of(int step, int token) const {
    return shared_.weights[step & 1][token];
  }

  // Once in each step, before its barrier.
  PLAIT_DEVICE void advance(int step) {
    if (is_feeder()) {
      const float wide =
          __uint_as_float(dtype_ == PLAIT_FP32 ? second_ << 16 | first_ : first_ << 16);
      reinterpret_cast<float*>(shared_.weights[(step + 1) & 1])[thread_index()] =
          dtype_ == PLAIT_FP16 ? widen_half(first_) : wide;
    }
    fetch();
  }

 private:
  PLAIT_DEVICE static bool is_feeder() { return thread_index() < kTileTokens * kPostEntries; }

  // In halves of a float, which need no test of the type that would wait for them.
  PLAIT_DEVICE void fetch() {
    first_ = left_ > 0 ? next_[0] : 0;
    second_ = left_ > 0 && dtype_ == PLAIT_FP32 ? next_[1] : 0;
    next_ += step_;
    --left_;
  }

  Shared& shared_;
  plait_dtype dtype_;
  const uint16_t* next_;
  int64_t step_;
  int left_ = 0;
  uint32_t first_ = 0, second_ = 0;
};

}  // namespace plait::cuda
