// The backward pass of the linear steps: post, mix and the static operators.
//
// Each source row (y, or a stream of x) went into every target with some weight. So its gradient is
// the weighted sum of the targets' gradients, and each weight's is a dot product with one of them.
#pragma once

#include "cpu/kernels/mix.h"
#include "cpu/kernels/post.h"

namespace plait::cpu::PLAIT_ISA {

// Both halves for one source, while the targets' gradients are in registers.
template <int kTargets, bool kWrites, class T>
void backprop_fixed(const float* targets, const float* weights, const T* source, T* grad_source,
                    int64_t count, LaneSums* dots, bool bypass_cache = false) {
  bypass_cache &= reinterpret_cast<uintptr_t>(grad_source) % 64 == 0;
  Vec factors[kTargets];
  Vec sums[kTargets][kSumParts] = {};
  PLAIT_UNROLL
  for (int j = 0; j < kTargets; ++j) factors[j] = splat(kWrites ? weights[j] : 0);
  const auto body = [&](int index, int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    const Pair values = access.read(source + column);
    Pair total = {};
    PLAIT_UNROLL
    for (int j = 0; j < kTargets; ++j) {
      const Pair target = access.read(targets + j * kStripStride + column);
      Vec& low = sums[j][index % kSumParts];
      low = fma(values.low, target.low, low);
      Vec& high = sums[j][(index + 1) % kSumParts];
      high = fma(values.high, target.high, high);
      total = j == 0 ? factors[j] * target : fma(factors[j], target, total);
    }
    if constexpr (kWrites) {
      bypass_cache ? past_cache(access).write(grad_source + column, total)
                   : access.write(grad_source + column, total);
    }
  };
  for_each_indexed_pair({0, count}, body);
  PLAIT_UNROLL
  for (int k = 0; k < kTargets * kSumParts; ++k)
    dots[k / kSumParts].parts[k % kSumParts] += sums[k / kSumParts][k % kSumParts];
}

// `grad_source` or `dots` is null where it is not wanted.
template <class T>
void backprop_row(const float* targets, int64_t n, const float* weights, const T* source,
                  T* grad_source, int64_t count, LaneSums* dots, bool bypass_cache) {
  if (grad_source != nullptr && dots != nullptr && n == 4) {
    backprop_fixed<4, true>(targets, weights, source, grad_source, count, dots, bypass_cache);
    return;
  }
  if (grad_source != nullptr) {
    with_streams(n, [&](auto streams) {
      mix_row(targets, kStripStride, streams, weights, grad_source, {0, count}, false);
    });
  }
  for (int64_t j = 0; j < n && dots != nullptr; ++j) {
    backprop_fixed<1, false>(targets + j * kStripStride, weights, source, grad_source, count,
                             dots + j);
  }
}

// One token's sums for the weights' gradients, lane by lane: post's, and then comb's rows.
PLAIT_INLINE int64_t dots_per_token(const BlendGradJob& job) {
  return (job.sources + 1) * job.targets;
}

// `targets` holds one strip of out's gradient, in fp32, with rows kStripStride apart.
inline void backprop_strip(const BlendGradJob& job, int64_t token, Range strip,
                           const float* targets, LaneSums* dots) {
  const auto backprop = [&](const Rows& rows, const Rows& grads, int64_t stream,
                            const float* weights, LaneSums* sums) {
    core::with_type(rows.dtype, [&]<class T>() {
      T* const grad = grads.data == nullptr ? nullptr : grads.at<T>(token, stream) + strip.begin;
      if (weights != nullptr) {
        backprop_row(targets, job.targets, weights, rows.at<T>(token, stream) + strip.begin, grad,
                     length(strip), sums, job.bypass_cache);
      } else if (grad != nullptr) {
        convert(targets + stream * kStripStride, grad, length(strip));
      }
    });
  };
  if (job.y.data != nullptr) {
    backprop(job.y, job.grad_y, 0, job.post.at(token), job.grad_post.data ? dots : nullptr);
  }
  for (int64_t i = 0; i < job.sources; ++i) {
    backprop(job.x, job.grad_x, i, job.comb.data ? job.comb.at(token, i) : nullptr,
             job.grad_comb.data ? dots + (i + 1) * job.targets : nullptr);
  }
}

inline void store_dots(const BlendGradJob& job, int64_t token, const LaneSums* dots) {
  for (int64_t j = 0; j < job.targets; ++j) {
    if (job.grad_post.data != nullptr) job.grad_post.at(token)[j] = sum_lanes(dots[j]);
    for (int64_t i = 0; i < job.sources && job.grad_comb.data != nullptr; ++i) {
      job.grad_comb.at(token, i)[j] = sum_lanes(dots[(i + 1) * job.targets + j]);
    }
  }
}

inline int64_t blend_backward_floats(const BlendGradJob& job) {
  return job.targets * kStripStride + dots_per_token(job) * kSumLanes;
}

inline void blend_backward(const BlendGradJob& job, Range tokens, Range columns, float* workspace) {
  auto* const dots = reinterpret_cast<LaneSums*>(workspace + job.targets * kStripStride);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t k = 0; k < dots_per_token(job); ++k) dots[k] = {};
    for (int64_t begin = columns.begin; begin < columns.end; begin += kStrip) {
      const Range strip = core::up_to(begin, kStrip, columns.end);
      core::with_type(job.grad_out.dtype, [&]<class T>() {
        for (int64_t j = 0; j < job.targets; ++j) {
          convert(job.grad_out.at<T>(token, j) + begin, workspace + j * kStripStride,
                  length(strip));
        }
      });
      backprop_strip(job, token, strip, workspace, dots);
    }
    store_dots(job, token, dots);
  }
  if (job.bypass_cache) finish_bypassing();
}

}  // namespace plait::cpu::PLAIT_ISA
