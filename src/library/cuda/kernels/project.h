// The first half of a pre: the fused post, the projection on tensor cores, and perhaps the mix.
//
// fn is as large as fifty tokens' streams, so it stays put and the tokens move: a block holds one
// chunk of it in registers from start to end, as high and low bf16 parts.
#pragma once

#include "cuda/kernels/fused_mix.h"

namespace plait::cuda {

// Which block does what. A block set is the neighbouring blocks that share tokens.
struct ProjectShare {
  PLAIT_DEVICE explicit ProjectShare(const PreJob& job) {
    const int chunks = static_cast<int>(core::divide_up(job.extent.width, kChunk));
    const int row_groups = static_cast<int>(core::divide_up(job.gates.logits, kGroupRows));
    const int rest = block_index() / job.sums.parts;
    part = block_index() % job.sums.parts;
    chunk = part % chunks;
    first_stream = part / chunks * kGroupStreams;
    first_row = rest % row_groups * kGroupRows;
    block_set = rest / row_groups;
  }

  int part, chunk, first_stream, first_row, block_set;
};

// A warp's columns of fn, as the tensor cores' left operand: eight rows' high parts above their
// low.
class HeldWeights {
 public:
  PLAIT_DEVICE HeldWeights(const PreJob& job, const ProjectShare& share, const LaneCoords& coords) {
    core::with_type(job.fn.dtype, [&]<class W>() {
      Pack<W> packs[kGroupStreams][kRowTiles] = {};
      for_each([&](int i, int tile) {
        const int row = share.first_row + tile * 8 + coords.token;
        const int stream = share.first_stream + i;
        if (row < job.gates.logits && stream < job.extent.streams &&
            coords.column < job.extent.width) {
          packs[i][tile] = load(job.fn.at<W>(row, stream, coords.column));
        }
      });
      for_each([&](int i, int tile) { parts_[i][tile] = split(widen(packs[i][tile])); });
    });
  }

  PLAIT_DEVICE void multiply(int stream, const Pack<core::BFloat16>& x,
                             float (&sums)[kRowTiles][4]) const {
    PLAIT_UNROLL
    for (int k = 0; k < 4; k += 2) {
      PLAIT_UNROLL
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const auto& [high, low] = parts_[stream][tile];
        mma(core::BFloat16{}, sums[tile],
            {high.words[k], low.words[k], high.words[k + 1], low.words[k + 1]},
            {x.words[k], x.words[k + 1]});
      }
    }
  }

 private:
  template <class Body>
  PLAIT_DEVICE static void for_each(const Body& body) {
    PLAIT_UNROLL
    for (int k = 0; k < kGroupStreams * kRowTiles; ++k) body(k / kRowTiles, k % kRowTiles);
  }

  Split<> parts_[kGroupStreams][kRowTiles];
};

// One warp's sums for a tile, laid out as PartialSums has them.
using WarpSums = float[(1 + kGroupRows) * kTileTokens];

template <class T>
PLAIT_DEVICE void project_tile(const HeldWeights& weights, const LaneCoords& coords,
                               const TileSlot<T>& slot, WarpSums& result) {
  float sums[kRowTiles][4] = {};
  float products[4] = {};  // of the tokens with each other: the diagonal has the sums of squares
  float squares = 0;
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    const Pack<T> x = load(slot.tokens[coords.token].streams[i] + coords.within_chunk);
    if constexpr (std::is_same_v<T, core::BFloat16>) {
      weights.multiply(i, x, sums);
      const uint32_t* const words = x.words;
      mma(T{}, products, {words[0], 0, words[1], 0}, {words[0], words[1]});
      mma(T{}, products, {words[2], 0, words[3], 0}, {words[2], words[3]});
    } else {
      const auto [high, low] = split(widen(x));
      weights.multiply(i, high, sums);
      weights.multiply(i, low, sums);
      accumulate(squares, widen(x), widen(x));
    }
  }
  squares = std::is_same_v<T, core::BFloat16> ? (coords.token % 2 == 0 ? products[0] : products[1])
                                              : sum_lanes<4>(squares);
  if (coords.quarter == coords.token / 2) result[coords.token] = squares;
  PLAIT_UNROLL
  for (int tile = 0; tile < kRowTiles; ++tile) {
    const float* const sum = sums[tile];
    reinterpret_cast<float2*>(result + kTileTokens)[tile * kWarp + lane_index()] = {
        sum[0] + sum[2], sum[1] + sum[3]};
  }
}

// The fused post of this lane's pack, in place. `out` is where stream 0 goes.
template <class T>
PLAIT_DEVICE void post_in_place(const PostJob& job, const PostWeights& weights,
                                typename TileSlot<T>::Token& token, T* out) {
  Floats<> y;
  core::with_type(job.y.dtype, [&]<class Y>() {
    y = widen(load(reinterpret_cast<const Y*>(token.y) + lane_column()));
  });
  Pack<T> streams[kGroupStreams];
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) streams[i] = load(token.streams[i] + lane_column());
  blend_four(job, weights, y, streams);
  PLAIT_UNROLL
  for (int j = 0; j < kGroupStreams; ++j) {
    store(token.streams[j] + lane_column(), streams[j]);
    store(out + j * job.out.stream_stride, streams[j]);
  }
}

// Thread k adds up entry k of the warps' sums, in order, and stores and returns it.
PLAIT_DEVICE float total_warps(const PreJob& job, const ProjectShare& share, int64_t tile,
                               const WarpSums (&warps)[kWarps]) {
  const int k = thread_index();
  const bool is_square = k < kTileTokens;
  const int rows = static_cast<int>(core::min(job.gates.logits - share.first_row, kGroupRows));
  if (k >= (1 + rows) * kTileTokens || (is_square && share.first_row > 0)) return 0;
  float total = 0;
  for (const WarpSums& sums : warps) total += sums[k];
  job.sums.at(tile, share.part)[share.first_row * kTileTokens + k] = total;
  return total;
}

struct ProjectShared {
  WarpSums warps[2][kWarps];  // by turns, so that a step needs only one barrier
  PostWeightsFeed::Shared feed;
  // The ring's slots follow.
};

// A fused post, and a mailbox, need exactly four streams.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) project_kernel(const __grid_constant__ PreJob job) {
  auto& memory = shared<ProjectShared>();
  const ProjectShare share(job);
  const LaneCoords coords(share.chunk);
  const TileIterator tiles(job.extent.tokens, share.block_set, job.block_sets);
  const int64_t column = int64_t{share.chunk} * kChunk + lane_column();
  const int own_steps =
      column < job.extent.width ? tiles.steps_with(warp_index(), job.extent.tokens) : 0;
  RowIterator out(job.x, tiles, 0, column);
  RowIterator u(job.u, tiles, 0, column);
  await_turn();
  TileRing<T> ring(job, tiles, share.chunk, share.first_stream,
                   reinterpret_cast<TileSlot<T>*>(&memory + 1));
  FusedMix fused_mix(job, share.block_set, share.chunk);
  PostWeightsFeed feed(job.first, tiles, memory.feed);
  const HeldWeights weights(job, share, coords);
  __syncthreads();

  // A tile's sums are totalled in the step after its own, and it is mixed `lag` steps after.
  const int lag = job.ring.lag;
  for (int step = 0; step < tiles.steps + std::max(lag, 1); ++step, ring.advance()) {
    const bool mixes = lag > 0 && step >= lag;
    if (mixes) fused_mix.peek(step - lag);
    ring.await();
    if (job.first.out) {
      if (step < own_steps) {
        post_in_place(job.first, feed.of(step, warp_index()), ring.tile().tokens[warp_index()],
                      out.take<T>());
      }
      feed.advance(step);
    }
    __syncthreads();
    ring.refill();
    if (step > 0 && step <= tiles.steps) {
      const float total = total_warps(job, share, tiles.tile(step - 1), memory.warps[~step & 1]);
      if (lag > 0) fused_mix.post(step - 1, total);
    }
    if (step < tiles.steps)
      project_tile(weights, coords, ring.tile(), memory.warps[step & 1][warp_index()]);
    if (mixes) {
      const Pack<T> mixed = fused_mix.mix(step - lag, ring.tile(lag));
      if (step - lag < own_steps) store(u.take<T>(), mixed);
    }
  }
}

}  // namespace plait::cuda
