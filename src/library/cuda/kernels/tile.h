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
  PLAIT_DEVICE explicit LaneCoords(int chunk)
      : column(int64_t{chunk} * kChunk + (warp_index() * 4 + quarter) * kPack) {}

  int token = lane_index() / 4;  // within the tile
  int quarter = lane_index() % 4;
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

  int first, stride, steps;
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
      : job_(job), tiles_(tiles), shared_(shared) {
    fetch(0);
    advance(-1);
  }

  [[nodiscard]] PLAIT_DEVICE const PostWeights& of(int step, int token) const {
    return shared_.weights[step & 1][token];
  }

  // Once in each step, before its barrier.
  PLAIT_DEVICE void advance(int step) {
    if (thread_index() < kTileTokens * kPostEntries) {
      reinterpret_cast<float*>(shared_.weights[(step + 1) & 1])[thread_index()] = fetched_;
    }
    fetch(step + 2);
  }

 private:
  PLAIT_DEVICE void fetch(int step) {
    const int64_t token = tiles_.first_token(step) + thread_index() / kPostEntries;
    const int row = thread_index() % kPostEntries / kGroupStreams;
    const int column = thread_index() % kGroupStreams;
    fetched_ = 0;
    if (thread_index() >= kTileTokens * kPostEntries || token >= job_.extent.tokens) return;
    if (row == 0 && job_.post) fetched_ = get(job_.post, token, column);
    if (row > 0 && job_.comb) fetched_ = get(job_.comb, token, row - 1, column);
  }

  const PostJob& job_;
  const TileIterator& tiles_;
  Shared& shared_;
  float fetched_ = 0;
};

}  // namespace plait::cuda
