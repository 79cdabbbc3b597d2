// The second half of a pre. The first blocks turn the sums of 32 tokens each into pre, post and
// comb. Beside them, one block for each token does what is left of u: the mix, the norm, or both.
#pragma once

#include "cuda/kernels/blend.h"
#include "cuda/kernels/gates.h"
#include "lanes/sinkhorn.h"

namespace plait::cuda {

template <int kFixed>
struct FinishShared {
  float sums[1 + kMostStreams<kFixed> * (kMostStreams<kFixed> + 2)][kWarp];  // and then logits
  float pre[kMostStreams<kFixed>];
  float slots[kWarps];
};

PLAIT_INLINE int64_t gate_blocks(const PreJob& job) {
  return job.post || job.saved ? core::divide_up(job.extent.tokens, kWarp) : 0;
}

PLAIT_INLINE bool is_mix_left(const PreJob& job) {
  return job.u && job.gates.logits > 0 && job.mailbox == nullptr;
}

PLAIT_INLINE int64_t finish_blocks(const PreJob& job) {
  return gate_blocks(job) + (is_mix_left(job) || job.norm.weight ? job.extent.tokens : 0);
}

template <int kFixed>
PLAIT_DEVICE void sinkhorn_token(float* matrix, int64_t streams, const core::Variant& variant,
                                 const Numbers& comb, int64_t token) {
  const auto n = stream_count<kFixed>(streams);
  sinkhorn_in_place(matrix, n, variant);
  for (int k = 0; k < n * n; ++k) *comb.at<float>(token, k / n, k % n) = matrix[k];
}

template <int kFixed>
PLAIT_DEVICE void finish_gates(const PreJob& job, int64_t first, FinishShared<kFixed>& memory) {
  const int n = static_cast<int>(stream_count<kFixed>(job.extent.streams));
  const int tokens = static_cast<int>(core::min(job.extent.tokens - first, kWarp));
  const core::Variant& variant = job.gates.variant;
  const int64_t token = first + lane_index();
  for (int k = thread_index(); k < (1 + job.gates.logits) * tokens; k += kThreads) {
    memory.sums[k / tokens][k % tokens] = total_parts(job.sums, first + k % tokens, k / tokens);
  }
  __syncthreads();
  const bool exists = lane_index() < tokens;
  const float factor = streams_inverse_rms(job, exists ? memory.sums[0][lane_index()] : 1);
  for (int row = warp_index(); exists && row < job.gates.logits; row += kWarps) {
    float& entry = memory.sums[1 + row][lane_index()];
    if (job.saved) *job.saved.at<float>(token, row, 0) = entry * factor;
    entry = Affine(job.gates, n, row)(entry * factor);
    if (row < n && job.pre) *job.pre.at<float>(token, row, 0) = pre_gate(entry, variant);
    if (row >= n && row < 2 * n) *job.post.at<float>(token, row - n, 0) = post_gate(entry, variant);
  }
  __syncthreads();
  if (thread_index() >= tokens) return;
  if (job.saved) *job.saved.at<float>(token, job.gates.logits, 0) = factor;
  if (!job.comb) return;
  float matrix[kMostStreams<kFixed> * kMostStreams<kFixed>];
  for (int k = 0; k < n * n; ++k) matrix[k] = memory.sums[1 + 2 * n + k][lane_index()];
  sinkhorn_token<kFixed>(matrix, n, variant, job.comb, token);
}

template <class T, int kFixed>
PLAIT_DEVICE void finish_row(const PreJob& job, int64_t token, FinishShared<kFixed>& memory) {
  const auto n = stream_count<kFixed>(job.extent.streams);
  const bool mixes = is_mix_left(job);
  if (mixes && warp_index() == 0) {
    const int row = static_cast<int>(core::min(lane_index(), n - 1));
    const Affine affine(job.gates, n, row);
    const float sum = total_parts(job.sums, token, lane_index() < n ? 1 + row : 0);
    const float factor = streams_inverse_rms(job, from_lane(sum, n));
    if (lane_index() < n) memory.pre[row] = pre_gate(affine(sum * factor), job.gates.variant);
  }
  __syncthreads();
  T* const u = job.u.at<T>(token, 0, 0);
  float squares = 0;
  for_each_column(job.extent.width, [&](int64_t column) {
    const auto pre = [&](int64_t i) { return memory.pre[i]; };
    const auto x = [&](int64_t i) { return load(job.x.at<T>(token, i, column)); };
    const Pack<T> mixed = mixes ? narrow<T>(mix_streams(n, pre, x)) : load(u + column);
    if (mixes) store(u + column, mixed);
    accumulate(squares, widen(mixed), widen(mixed));
  });
  if (!job.norm.weight) return;
  const float factor =
      inverse_rms(sum_block(squares, memory.slots), job.extent.true_width, job.norm.eps);
  for_each_column(job.extent.width, [&](int64_t column) {
    const Floats<> scaled = factor * widen(load(u + column));
    store(u + column, narrow<T>(scaled * read(job.norm.weight, 0, 0, column)));
  });
}

template <class T, int kFixed>
__global__ void __launch_bounds__(kThreads, 3) finish_kernel(const __grid_constant__ PreJob job) {
  auto& memory = shared<FinishShared<kFixed>>();
  await_turn();
  if (block_index() < gate_blocks(job)) {
    finish_gates(job, int64_t{block_index()} * kWarp, memory);
  } else {
    finish_row<T>(job, block_index() - gate_blocks(job), memory);
  }
}

template <int kFixed>
__global__ void sinkhorn_kernel(const __grid_constant__ SinkhornJob job) {
  const auto n = stream_count<kFixed>(job.streams);
  for_each_item(job.tokens, [&](int64_t token) {
    float matrix[kMostStreams<kFixed> * kMostStreams<kFixed>];
    get_all(job.logits, token, n, n, matrix);
    sinkhorn_token<kFixed>(matrix, n, job.variant, job.comb, token);
  });
}

}  // namespace plait::cuda
