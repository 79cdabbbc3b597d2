// A pre's backward pass for a block of tokens, and on through the fused post if there is one.
//
// The gradient of the streams between the two exists only a strip at a time, in fp32, in cache.
#pragma once

#include "cpu/kernels/backward/gates.h"
#include "cpu/kernels/prefetch.h"

namespace plait::cpu::PLAIT_ISA {

// Where the parts of the workspace start, in floats.
struct PreGradLayout {
  explicit PreGradLayout(const PreGradJob& job)
      : token_strips(job.forward.mix.streams * kStripStride),
        token_dots(job.first == nullptr ? 0 : dots_per_token(*job.first)),
        grad_mix(kBackwardTokens * token_strips),
        dots(grad_mix + kBackwardTokens * padded_width(job)),
        factors(dots + kBackwardTokens * token_dots * kSumLanes),
        gates(factors + core::round_up(job.forward.logits * kBackwardTokens, 16)),
        end(gates + gates_backward_floats(job)) {}

  int64_t token_strips, token_dots;  // each token's share
  int64_t grad_mix, dots, factors, gates, end;
};

inline int64_t pre_backward_floats(const PreGradJob& job) { return PreGradLayout(job).end; }

// Writes the part that comes through fn, for one strip of one stream of every token.
[[gnu::noinline]] inline void through_fn(const float* factors, const float* panel, int64_t logits,
                                         int64_t tokens, int64_t width, float* strips,
                                         int64_t token_stride, RowPrefetcher& prefetcher,
                                         int64_t bytes_per_tile) {
  for (int64_t column = 0; column < width; column += kPairLanes) {
    for_each_outer_tile(tokens, [&]<int kRows>(int64_t first) PLAIT_INLINE_LAMBDA {
      prefetcher.fetch(bytes_per_tile);
      outer_tile<kRows>(factors + first, kBackwardTokens, panel, logits,
                        [=](int t, Pair sum) PLAIT_INLINE_LAMBDA {
                          FullAccess{}.write(strips + (first + t) * token_stride + column, sum);
                        });
    });
    panel += panel_stride(logits);
  }
}

// Adds the other parts to `part`, and writes the sum to `to`.
template <class T, class To>
void add_direct_terms(const float* part, float pre, const float* grad_mix, float shrink, const T* x,
                      const T* incoming, To* to, int64_t width) {
  for_each_pair({0, width}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    Pair sum = fma(splat(pre), access.read(grad_mix + column), access.read(part + column));
    sum = fma(splat(shrink), access.read(x + column), sum);
    access.write(to + column, incoming == nullptr ? sum : sum + access.read(incoming + column));
  });
}

inline void complete_strip(const PreGradJob& job, int64_t token, Range strip,
                           const StreamGradTerms& terms, int64_t slot, float* strips) {
  const MixJob& mix = job.forward.mix;
  const float* const grad_mix = terms.grad_mix + slot * padded_width(job) + strip.begin;
  core::with_type(mix.x.dtype, [&]<class T>() {
    for (int64_t i = 0; i < mix.streams; ++i) {
      float* const part = strips + i * kStripStride;
      const auto add = [&](const T* incoming, auto* to) {
        add_direct_terms(part, terms.pre[slot][i], grad_mix, terms.shrink[slot],
                         mix.x.at<T>(token, i) + strip.begin, incoming, to, length(strip));
      };
      if (job.first == nullptr) {
        add(nullptr, job.grad_x.at<T>(token, i) + strip.begin);
      } else {
        const Rows& incoming = job.first->grad_out;
        add(incoming.data == nullptr ? nullptr : incoming.at<T>(token, i) + strip.begin, part);
      }
    }
  });
}

// What the steps after `through_fn` will read and write.
inline void look_ahead(const PreGradJob& job, Range tokens, Range strip,
                       RowPrefetcher& prefetcher) {
  const int64_t n = job.forward.mix.streams;
  prefetcher.add(job.grad_x, tokens, n, strip);
  if (job.first == nullptr) return;
  prefetcher.add(job.first->grad_out, tokens, n, strip);
  prefetcher.add(job.first->x, tokens, n, strip);
  prefetcher.add(job.first->y, tokens, 1, strip);
  if (job.first->bypass_cache) return;
  prefetcher.add(job.first->grad_x, tokens, n, strip);
  prefetcher.add(job.first->grad_y, tokens, 1, strip);
}

inline void pre_backward(const PreGradJob& job, Range tokens, float* workspace) {
  const PreJob& forward = job.forward;
  const PreGradLayout layout(job);
  StreamGradTerms terms;
  terms.factors = workspace + layout.factors;
  terms.grad_mix = workspace + layout.grad_mix;
  std::memset(workspace + layout.dots, 0, (layout.gates - layout.dots) * sizeof(float));
  for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
    gates_backward(job, core::up_to(first, kLanes, tokens.end), first - tokens.begin, terms,
                   workspace + layout.gates);
  }
  if (job.first == nullptr && job.grad_x.data == nullptr) return;

  auto* const dots = reinterpret_cast<LaneSums*>(workspace + layout.dots);
  const bool bypass_cache = job.first != nullptr && job.first->bypass_cache;
  // More lines than a core can have in flight would stall it.
  const int64_t bytes_per_tile = bypass_cache && kLanes < 16 ? 512 : 768;
  for (int64_t begin = 0; begin < forward.mix.width; begin += kStrip) {
    const Range strip = core::up_to(begin, kStrip, forward.mix.width);
    RowPrefetcher prefetcher(workspace);
    look_ahead(job, tokens, strip, prefetcher);
    for (int64_t i = 0; i < forward.mix.streams; ++i) {
      through_fn(terms.factors, forward.fn.at(0, i) + panel_floats(forward.logits, begin),
                 forward.logits, length(tokens), length(strip), workspace + i * kStripStride,
                 layout.token_strips, prefetcher, bytes_per_tile);
    }
    for (int64_t slot = 0; slot < length(tokens); ++slot) {
      float* const strips = workspace + slot * layout.token_strips;
      complete_strip(job, tokens.begin + slot, strip, terms, slot, strips);
      if (job.first == nullptr) continue;
      backprop_strip(*job.first, tokens.begin + slot, strip, strips,
                     dots + slot * layout.token_dots);
    }
  }
  for (int64_t slot = 0; slot < length(tokens) && job.first != nullptr; ++slot) {
    store_dots(*job.first, tokens.begin + slot, dots + slot * layout.token_dots);
  }
  if (bypass_cache) finish_bypassing();
}

}  // namespace plait::cpu::PLAIT_ISA
