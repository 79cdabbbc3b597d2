// The second half of a pre's backward pass: the streams' gradient. With four streams it never
// reaches memory, but goes straight back through the fused post.
#pragma once

#include "cuda/backward_jobs.h"
#include "cuda/kernels/tile.h"

namespace plait::cuda {

// All of a stream's gradient but the projection's part.
template <class T>
PLAIT_DEVICE Floats<> direct_gradient(const Pack<T>& grad_out, float pre, const Floats<>& grad_mix,
                                      float shrink, const Pack<T>& x) {
  Floats<> gradient = widen(grad_out);
  accumulate(gradient, pre, grad_mix);
  accumulate(gradient, shrink, widen(x));
  return gradient;
}

template <class T>
PLAIT_DEVICE Pack<T> load_if(bool is_wanted, const Rows& rows, int64_t token, int64_t stream,
                             int64_t column) {
  return is_wanted && rows ? load(rows.at<T>(token, stream, column)) : Pack<T>{};
}

// Any number of streams, with no post: one thread for each pack.
template <class T>
__global__ void __launch_bounds__(kThreads)
    streams_backward_kernel(const __grid_constant__ StreamsGradJob job) {
  const int64_t packs = job.extent.width / kPack;
  for_each_item(job.extent.tokens * job.extent.streams * packs, [&](int64_t item) {
    const int64_t column = item % packs * kPack;
    const int64_t i = item / packs % job.extent.streams;
    const int64_t token = item / packs / job.extent.streams;
    Floats<> gradient =
        direct_gradient(load_if<T>(true, job.grad_out, token, i, column), job.terms.pre(token)[i],
                        job.grad_mix ? read(job.grad_mix, token, 0, column) : Floats<>{},
                        job.terms.shrink(token), load_if<T>(true, job.x, token, i, column));
    for (int row = 0; row < job.terms.logits; ++row) {
      accumulate(gradient, job.terms.factors(token)[row], read(job.fn, row, i, column));
    }
    store(job.grad_x.at<T>(token, i, column), narrow<T>(gradient));
  });
}

// A warp's columns of fn, as the tensor cores' right operand: eight rows' high parts, then their
// low. The left operand has the tokens' high factors above their low. The columns are so arranged
// that four products leave each lane with its own pack.
class HeldColumns {
 public:
  PLAIT_DEVICE HeldColumns(const StreamsGradJob& job, const LaneCoords& coords) {
    const int64_t column = coords.column + (coords.token / 2 - coords.quarter) * kPack;
    const bool is_odd = coords.token % 2 == 1;
    core::with_type(job.fn.dtype, [&]<class W>() {
      PLAIT_UNROLL
      for (int k = 0; k < kGroupStreams * kRowTiles; ++k) {
        const int row = k % kRowTiles * 8 + 2 * coords.quarter;
        const bool exists = row < job.terms.logits && column < job.extent.width;
        const Floats<> upper = widen(load_if<W>(exists, job.fn, row, k / kRowTiles, column));
        const Floats<> lower = widen(load_if<W>(exists, job.fn, row + 1, k / kRowTiles, column));
        Floats<> pairs;
        PLAIT_UNROLL
        for (int e = 0; e < kPack; e += 2) {
          pairs.at[e] = is_odd ? upper.at[e + 1] : upper.at[e];
          pairs.at[e + 1] = is_odd ? lower.at[e + 1] : lower.at[e];
        }
        parts_[k / kRowTiles][k % kRowTiles] = split(pairs);
      }
    });
  }

  // Word q of `factors` has this lane's two rows of tile q.
  PLAIT_DEVICE void add_product(int stream, const Split<>& factors, Floats<>& gradient) const {
    PLAIT_UNROLL
    for (int e = 0; e < kPack / 2; ++e) {
      float sums[4] = {};
      PLAIT_UNROLL
      for (int q = 0; q < kRowTiles; ++q) {
        const uint32_t high = factors.high.words[q];
        const uint32_t low = factors.low.words[q];
        mma(core::BFloat16{}, sums, {high, low, high, low},
            {parts_[stream][q].high.words[e], parts_[stream][q].low.words[e]});
      }
      gradient.at[2 * e] += sums[0] + sums[2];
      gradient.at[2 * e + 1] += sums[1] + sums[3];
    }
  }

 private:
  Split<> parts_[kGroupStreams][kRowTiles];
};

template <class T>
PLAIT_DEVICE void form_gradient(const StreamsGradJob& job, const HeldColumns& fn,
                                const LaneCoords& coords, int64_t token,
                                Floats<> (&gradient)[kGroupStreams]) {
  const bool has_terms = token < job.extent.tokens && job.terms.data != nullptr;
  const bool exists = token < job.extent.tokens && coords.column < job.extent.width;
  Pack<T> grad_out[kGroupStreams];
  Pack<T> x[kGroupStreams];
  float pre[kGroupStreams];
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    grad_out[i] = load_if<T>(exists, job.grad_out, token, i, coords.column);
    x[i] = load_if<T>(exists, job.x, token, i, coords.column);
    pre[i] = has_terms ? job.terms.pre(token)[i] : 0;
  }
  const float shrink = has_terms ? job.terms.shrink(token) : 0;
  Floats<> factors = {};
  PLAIT_UNROLL
  for (int k = 0; k < 2 * kRowTiles; ++k) {
    const int row = k / 2 * 8 + 2 * coords.quarter + k % 2;
    if (has_terms && row < job.terms.logits) factors.at[k] = job.terms.factors(token)[row];
  }
  const Floats<> grad_mix =
      exists && job.grad_mix ? read(job.grad_mix, token, 0, coords.column) : Floats<>{};
  const Split<> parts = split(factors);
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    gradient[i] = direct_gradient(grad_out[i], pre[i], grad_mix, shrink, x[i]);
    if (job.fn) fn.add_product(i, parts, gradient[i]);
  }
}

// Writes y's and x's gradients, and leaves the warp's part of the weights' in `dots`.
template <class T>
PLAIT_DEVICE void post_backward(const StreamsGradJob& job, const PostWeights& weights,
                                const LaneCoords& coords, int64_t token,
                                const Floats<> (&gradient)[kGroupStreams], PostWeights& dots) {
  const bool exists = token < job.extent.tokens && coords.column < job.extent.width;
  Pack<T> x[kGroupStreams];
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    x[i] = load_if<T>(exists, job.post.x, token, i, coords.column);
  }
  // One source: its gradient, given its four weights, and theirs.
  const auto back_to = [&](const Floats<>& source, const float* own_weights, float* own_dots) {
    Floats<> sum = {};
    float mine = 0;
    PLAIT_UNROLL
    for (int j = 0; j < kGroupStreams; ++j) {
      accumulate(sum, own_weights[j], gradient[j]);
      float dot = 0;
      accumulate(dot, source, gradient[j]);
      dot = sum_lanes<4>(dot);
      if (j == coords.quarter) mine = dot;
    }
    own_dots[coords.quarter] = mine;
    return sum;
  };
  const Floats<> y = exists ? read(job.post.y, token, 0, coords.column) : Floats<>{};
  const Floats<> grad_y = back_to(y, weights.post, dots.post);
  if (exists && job.grad_y) write(job.grad_y, token, 0, coords.column, grad_y);
  PLAIT_UNROLL
  for (int i = 0; i < kGroupStreams; ++i) {
    const int row = i * kGroupStreams;
    const Pack<T> grad_x =
        job.post.comb ? narrow<T>(back_to(widen(x[i]), weights.comb + row, dots.comb + row))
                      : narrow<T>(gradient[i]);
    if (exists && job.grad_x) store(job.grad_x.at<T>(token, i, coords.column), grad_x);
  }
}

struct StreamsGradShared {
  PostWeights dots[2][kWarps][kTileTokens];  // by turns, so that a step needs only one barrier
  PostWeightsFeed::Shared feed;
};

PLAIT_DEVICE void prefetch_inputs(const StreamsGradJob& job, int64_t first_token, int chunk) {
  prefetch_tile(job.grad_out, job.extent, kGroupStreams, first_token, chunk);
  prefetch_tile(job.x, job.extent, kGroupStreams, first_token, chunk);
  prefetch_tile(job.grad_mix, job.extent, 1, first_token, chunk);
  prefetch_tile(job.post.x, job.extent, kGroupStreams, first_token, chunk);
  prefetch_tile(job.post.y, job.extent, 1, first_token, chunk);
}

// As in the forward pass, a block holds one chunk of fn and walks through tiles of tokens.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    four_streams_backward_kernel(const __grid_constant__ StreamsGradJob job) {
  auto& memory = shared<StreamsGradShared>();
  const int chunks = static_cast<int>(core::divide_up(job.extent.width, kChunk));
  const int chunk = block_index() % chunks;
  const LaneCoords coords(chunk);
  const TileIterator tiles(job.extent.tokens, block_index() / chunks, job.block_sets);
  prefetch_inputs(job, tiles.first_token(0), chunk);
  PostWeightsFeed feed(job.post, tiles, memory.feed);
  const HeldColumns fn(job, coords);
  __syncthreads();

  for (int step = 0; step < tiles.steps; ++step) {
    const int64_t token = tiles.first_token(step) + coords.token;
    prefetch_inputs(job, tiles.first_token(step + 1), chunk);
    Floats<> gradient[kGroupStreams];
    form_gradient<T>(job, fn, coords, token, gradient);
    if (!job.post.x) {
      PLAIT_UNROLL
      for (int i = 0; i < kGroupStreams; ++i) {
        if (token >= job.extent.tokens || coords.column >= job.extent.width) continue;
        store(job.grad_x.at<T>(token, i, coords.column), narrow<T>(gradient[i]));
      }
      continue;
    }
    auto& dots = memory.dots[step % 2];
    post_backward<T>(job, feed.of(step, coords.token), coords, token, gradient,
                     dots[warp_index()][coords.token]);
    feed.advance(step);
    __syncthreads();
    const int64_t owner = tiles.first_token(step) + thread_index() / kPostEntries;
    if (thread_index() < kTileTokens * kPostEntries && owner < job.extent.tokens) {
      float total = 0;
      for (const auto& warp : dots) total += reinterpret_cast<const float*>(warp)[thread_index()];
      job.dots[(owner * chunks + chunk) * kPostEntries + thread_index() % kPostEntries] = total;
    }
  }
}

}  // namespace plait::cuda
