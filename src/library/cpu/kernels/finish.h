// The second half of a pre: from the projection's sums to pre, post and comb, and then the mix.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/mix.h"
#include "cpu/kernels/sinkhorn.h"

namespace plait::cpu::PLAIT_ISA {

// Adds up the chunks in order, and leaves in each lane one token's normalised projection, followed
// by its inverse RMS.
inline void total_chunks(const PreJob& job, int64_t tokens, const float* sums, Vec* projection) {
  const int64_t chunks = chunks_of(job);
  const int64_t stride = sums_per_chunk(job);
  for (int64_t row = 0; row <= job.logits; ++row) projection[row] = Vec{};
  for (int64_t lane = 0; lane < tokens; ++lane) {
    for (int64_t first = 0; first <= job.logits; first += kLanes) {
      Vec total = {};
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        total += load(sums + (lane * chunks + chunk) * stride + first);
      }
      for (int64_t k = 0; k < kLanes && first + k <= job.logits; ++k) {
        projection[first + k][lane] = total[k];
      }
    }
  }
  Vec factor = {};
  for (int64_t lane = 0; lane < tokens; ++lane) {
    factor[lane] =
        inverse_rms(projection[job.logits][lane], job.mix.streams * job.mix.width, job.variant);
  }
  for (int64_t row = 0; row < job.logits; ++row) projection[row] *= factor;
  projection[job.logits] = factor;
}

PLAIT_INLINE Vec logit_of(const PreJob& job, int64_t row, Vec projection) {
  return fma(projection, splat(job.scale[part_of(row, job.mix.streams)]), splat(job.base[row]));
}

// Turns the first `rows` of the normalised projection into pre, post and comb, in place.
inline void activate(const PreJob& job, int64_t rows, Vec* values) {
  const int64_t n = job.mix.streams;
  const core::Variant& variant = job.variant;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t part = part_of(row, n);
    Vec value = logit_of(job, row, values[row]);
    if (part == 0) value = sigmoid(value) + splat(variant.pre_eps);
    if (part == 1) value = fma(splat(variant.post_gain), sigmoid(value), splat(variant.post_eps));
    values[row] = value;
  }
  if (rows > 2 * n) sinkhorn_lanes(values + 2 * n, n, variant);
}

inline void finish(const PreJob& job, const PreBlock& block, Range columns, float* workspace) {
  const Range tokens = block.tokens;
  const int64_t n = job.mix.streams;
  Vec* const values = reinterpret_cast<Vec*>(workspace);
  for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
    const Range batch = core::up_to(first, kLanes, tokens.end);
    total_chunks(job, length(batch),
                 block.sums + (first - tokens.begin) * chunks_of(job) * sums_per_chunk(job),
                 values);
    if (columns.begin == 0) {
      if (job.saved.data != nullptr) lanes_to_rows(values, batch, 1, job.logits + 1, job.saved);
      activate(job, job.logits, values);
      if (job.mix.pre.data != nullptr) lanes_to_rows(values, batch, 1, n, job.mix.pre);
      if (job.post.data != nullptr) lanes_to_rows(values + n, batch, 1, n, job.post);
      if (job.comb.data != nullptr) lanes_to_rows(values + 2 * n, batch, n, n, job.comb);
    } else {
      activate(job, n, values);
    }
    if (job.mix.u.data == nullptr || job.delayed_pre.data != nullptr) continue;
    for (int64_t lane = 0; lane < length(batch); ++lane) {
      float pre[PLAIT_MAX_STREAMS];
      for (int64_t i = 0; i < n; ++i) pre[i] = values[i][lane];
      mix_token(job.mix, block.x.from(first + lane - tokens.begin), first + lane, pre, columns);
    }
  }
  if (job.mix.bypass_cache) finish_bypassing();
}

}  // namespace plait::cpu::PLAIT_ISA
