// The first half of a pre: the fused post, the projection on tensor cores, and perhaps the mix.
//
// fn is as large as fifty tokens' streams, so it stays put and the tokens move: a block holds one
// chunk of it in registers from start to end, as high and low bf16 parts.
#pragma once

#include "cuda/kernels/fused_mix.h"

namespace plait::cuda {

inline constexpr int kPrefetchSteps = 3;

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
                               const Pack<T> (&streams)[kGroupStreams], WarpSums& result) {
  float sums[kRowTiles][4] = {};
  float squares[2] = {};
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    const Floats<> values = widen(streams[i]);
    accumulate(squares[i % 2], values, values);
    if constexpr (std::is_same_v<T, core::BFloat16>) {
      weights.multiply(i, streams[i], sums);
    } else {
      const auto [high, low] = split(values);
      weights.multiply(i, high, sums);
      weights.multiply(i, low, sums);
    }
  }
  const float sum_of_squares = sum_lanes<4>(squares[0] + squares[1]);
  if (coords.quarter == 0) result[coords.token] = sum_of_squares;
  PLAIT_UNROLL
  for (int tile = 0; tile < kRowTiles; ++tile) {
    const float* const sum = sums[tile];
    reinterpret_cast<float2*>(result + kTileTokens)[tile * kWarp + lane_index()] = {
        sum[0] + sum[2], sum[1] + sum[3]};
  }
}

// What a thread reads of one tile. Beyond the arrays' ends it is zero.
template <class T>
struct TileInput {
  AnyPack<> y;
  Pack<T> streams[kGroupStreams];
};

template <class T>
PLAIT_DEVICE TileInput<T> load_tile(const PreJob& job, const ProjectShare& share, int64_t token,
                                    int64_t column) {
  TileInput<T> input = {};
  if (token >= job.extent.tokens || column >= job.extent.width) return input;
  const Rows& x = job.first.out ? job.first.x : job.x;
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    const int stream = share.first_stream + i;
    if (stream < job.extent.streams) input.streams[i] = load(x.at<T>(token, stream, column));
  }
  if (job.first.out) input.y = load_any(job.first.y, token, 0, column);
  return input;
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

template <class T>
struct ProjectShared {
  WarpSums warps[2][kWarps];  // by turns, so that a step needs only one barrier
  PostWeightsFeed::Shared feed;
  typename FusedMix<T>::Shared fused_mix;  // last: without a mailbox, the launch leaves it out
};

// A fused post, and a mailbox, need exactly four streams.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) project_kernel(const __grid_constant__ PreJob job) {
  let_next_kernel_start();
  auto& memory = shared<ProjectShared<T>>();
  const ProjectShare share(job);
  const LaneCoords coords(share.chunk);
  const TileIterator tiles(job.extent.tokens, share.block_set, job.block_sets);
  const auto token_at = [&](int step) { return tiles.first_token(step) + coords.token; };

  TileInput<T> next = load_tile<T>(job, share, token_at(0), coords.column);
  PostWeightsFeed feed(job.first, tiles, memory.feed);
  const HeldWeights weights(job, share, coords);
  FusedMix<T> fused_mix(job, share.block_set, share.chunk, coords, memory.fused_mix);
  const int lag = job.mailbox != nullptr ? kMixLag : 0;
  __syncthreads();

  for (int step = 0; step < tiles.steps + lag; ++step) {
    const bool mixes = lag > 0 && step >= lag;
    const bool projects = step < tiles.steps;
    if (mixes) fused_mix.peek(step - lag);
    TileInput<T> now = next;
    if (projects) {
      if (job.first.out) {
        blend_four(job.first, feed.of(step, coords.token), widen(now.y, job.first.y.dtype),
                   now.streams);
      }
      next = load_tile<T>(job, share, token_at(step + 1), coords.column);
      if (job.extent.streams == kGroupStreams) {
        const int64_t ahead = tiles.first_token(step + kPrefetchSteps);
        prefetch_tile(job.first.out ? job.first.x : job.x, job.extent, kGroupStreams, ahead,
                      share.chunk);
        prefetch_tile(job.first.y, job.extent, 1, ahead, share.chunk);
      }
      if (job.first.out && token_at(step) < job.extent.tokens && coords.column < job.extent.width) {
        PLAIT_UNROLL
        for (int j = 0; j < kGroupStreams; ++j) {
          store(job.x.at<T>(token_at(step), j, coords.column), now.streams[j]);
        }
      }
      project_tile(weights, coords, now.streams, memory.warps[step % 2][warp_index()]);
      feed.advance(step);
    }
    if (mixes) fused_mix.collect(step - lag);
    __syncthreads();
    if (projects) {
      const float total = total_warps(job, share, tiles.tile(step), memory.warps[step % 2]);
      if (lag > 0) fused_mix.post(step, total);
    }
    if (mixes) fused_mix.mix(step - lag, token_at(step - lag));
    if (lag > 0) fused_mix.keep(step, now.streams);
  }
}

}  // namespace plait::cuda
