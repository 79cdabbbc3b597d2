// The first half of a pre's backward pass: from u, pre, post and comb back to the projection.
#pragma once

#include "cpu/kernels/backward/blend.h"
#include "cpu/kernels/backward/outer.h"
#include "cpu/kernels/backward/sinkhorn.h"
#include "cpu/kernels/finish.h"

namespace plait::cpu::PLAIT_ISA {

// More would read fn less often, but push their own strips out of the second-level cache.
inline constexpr int64_t kBackwardTokens = 12;
static_assert(kBackwardTokens % kTallTile == 0);

// The gradient that reaches stream i of a block's token t is
//   pre[t][i] * grad_mix[t] + shrink[t] * x[t][i] + sum over r of factors[r][t] * fn[r][i].
struct StreamGradTerms {
  float pre[kBackwardTokens][PLAIT_MAX_STREAMS];
  float shrink[kBackwardTokens];  // from the RMS
  float* factors;                 // [logits][kBackwardTokens]
  float* grad_mix;                // [kBackwardTokens][padded_width]: u's, before the norm
};

PLAIT_INLINE int64_t padded_width(const PreGradJob& job) {
  return core::round_up(job.forward.mix.width, 32) + 16;
}

// Fills one token's `grad_mix`, and adds the mix's part of pre's gradient to lane `lane`.
inline void mix_backward(const PreGradJob& job, int64_t token, const float* pre, float* grad_mix,
                         float* spare_row, Vec* grad_pre, int64_t lane) {
  const MixJob& mix = job.forward.mix;
  if (job.grad_u.data == nullptr) {
    std::memset(grad_mix, 0, mix.width * sizeof(float));
    return;
  }
  core::with_type(mix.x.dtype, [&]<class T>() {
    convert(job.grad_u.at<T>(token), grad_mix, mix.width);
    if (mix.norm_weight != nullptr) {  // which needs the mix again
      T* const mixed = reinterpret_cast<T*>(spare_row);
      with_streams(mix.streams, [&](auto n) {
        mix_row(mix.x.at<T>(token), mix.x.stream_stride, n, pre, mixed, {0, mix.width}, false);
      });
      unnormalise_row(mixed, mix.width, mix.norm_weight, mix.norm_eps, grad_mix,
                      job.norm_terms.data == nullptr ? nullptr : job.norm_terms.at(token));
    }
    for (int64_t i = 0; i < mix.streams && job.forward.logits > 0; ++i) {
      grad_pre[i][lane] += dot(grad_mix, mix.x.at<T>(token, i), mix.width);
    }
  });
}

// Turns the gradients of pre, post and comb into their logits', in place.
inline void activate_backward(const PreJob& job, Vec* logits, Vec* gradient, Vec* tape) {
  const int64_t n = job.mix.streams;
  for (int64_t row = 0; row < core::min(job.logits, 2 * n); ++row) {
    const Vec slope = sigmoid(logits[row]) * sigmoid(-logits[row]);
    gradient[row] *= row < n ? slope : slope * splat(job.variant.post_gain);
  }
  if (job.logits > 2 * n) {
    sinkhorn_backward_lanes(logits + 2 * n, gradient + 2 * n, n, job.variant, tape);
  }
}

// From the logits' gradient, the terms for the streams' gradient and for the parameters'.
inline void projection_backward(const PreGradJob& job, Range batch, int64_t slot, const Vec* saved,
                                Vec* gradient, StreamGradTerms& terms) {
  const PreJob& forward = job.forward;
  const int64_t n = forward.mix.streams;
  const Vec inverse = saved[forward.logits];
  Vec along = {};
  for (int64_t row = 0; row < forward.logits; ++row) {
    const Vec for_scale = gradient[row] * saved[row];
    const Vec scale = splat(forward.scale[part_of(row, n)]);
    const Vec factor = gradient[row] * scale * inverse;
    along = fma(for_scale, scale, along);
    for (int64_t lane = 0; lane < length(batch); ++lane) {
      job.gate_terms.at(batch.begin + lane, 0)[row] = gradient[row][lane];
      job.gate_terms.at(batch.begin + lane, 1)[row] = for_scale[lane];
      job.fn_terms.at(batch.begin + lane)[row] = factor[lane];
      terms.factors[row * kBackwardTokens + slot + lane] = factor[lane];
    }
  }
  for (int64_t lane = 0; lane < length(batch); ++lane) {
    terms.shrink[slot + lane] = -along[lane] * inverse[lane] *
                                inverse_root(inverse[lane], forward.variant) /
                                static_cast<float>(n * forward.mix.width);
  }
}

PLAIT_INLINE int64_t gate_rows(const PreJob& job) { return job.logits + 2 * job.mix.streams + 1; }

PLAIT_INLINE int64_t gates_backward_floats(const PreGradJob& job) {
  const PreJob& forward = job.forward;
  const int64_t tape = sinkhorn_tape_vectors(forward.mix.streams, forward.variant.iterations);
  return padded_width(job) + (3 * gate_rows(forward) + tape) * kLanes;
}

// `batch` is at most kLanes tokens, which have the places from `slot` on in `terms`.
inline void gates_backward(const PreGradJob& job, Range batch, int64_t slot, StreamGradTerms& terms,
                           float* workspace) {
  const PreJob& forward = job.forward;
  const int64_t n = forward.mix.streams;
  Vec* const saved = reinterpret_cast<Vec*>(workspace + padded_width(job));
  Vec* const logits = saved + gate_rows(forward);
  Vec* const gradient = logits + gate_rows(forward);
  rows_to_lanes(forward.saved, batch, 1, forward.logits + 1, saved);
  for (int64_t row = 0; row < forward.logits; ++row)
    logits[row] = logit_of(forward, row, saved[row]);
  rows_to_lanes(job.grad_pre, batch, 1, n, gradient);
  rows_to_lanes(job.grad_post, batch, 1, n, gradient + n);
  if (forward.logits > 2 * n) rows_to_lanes(job.grad_comb, batch, n, n, gradient + 2 * n);

  for (int64_t i = 0; i < n; ++i) {
    const Vec pre = forward.logits > 0 ? sigmoid(logits[i]) + splat(forward.variant.pre_eps)
                                       : splat(1 / static_cast<float>(n));
    for (int64_t lane = 0; lane < length(batch); ++lane) terms.pre[slot + lane][i] = pre[lane];
  }
  // A delayed pre came from the step before, and its gradient goes back there.
  const bool is_delayed = forward.delayed_pre.data != nullptr;
  Vec grad_delayed[PLAIT_MAX_STREAMS];
  for (int64_t i = 0; i < n; ++i) grad_delayed[i] = Vec{};
  for (int64_t lane = 0; lane < length(batch); ++lane) {
    float* const pre = terms.pre[slot + lane];
    if (is_delayed) std::memcpy(pre, forward.delayed_pre.at(batch.begin + lane), n * sizeof(float));
    mix_backward(job, batch.begin + lane, pre, terms.grad_mix + (slot + lane) * padded_width(job),
                 workspace, is_delayed ? grad_delayed : gradient, lane);
  }
  if (job.grad_delayed_pre.data != nullptr)
    lanes_to_rows(grad_delayed, batch, 1, n, job.grad_delayed_pre);
  activate_backward(forward, logits, gradient, gradient + gate_rows(forward));
  projection_backward(job, batch, slot, saved, gradient, terms);
}

}  // namespace plait::cpu::PLAIT_ISA
