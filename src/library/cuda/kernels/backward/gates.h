// The first half of a pre's backward pass: from u, pre, post and comb back to the projection.
#pragma once

#include "cuda/backward_jobs.h"
#include "cuda/kernels/blend.h"
#include "cuda/kernels/gates.h"
#include "lanes/sinkhorn_backward.h"

namespace plait::cuda {

// As the forward pass had it.
PLAIT_DEVICE float pre_again(const Gates& gates, const Numbers& saved, int64_t streams,
                             int64_t token, int i) {
  if (gates.logits == 0) return 1 / static_cast<float>(streams);
  return pre_gate(Affine(gates, streams, i)(*saved.at<float>(token, i, 0)), gates.variant);
}

struct NormGradShared {
  float pre[PLAIT_MAX_STREAMS];
  float slots[2][kWarps];
};

// One block for each token. The mix waits in grad_mix between the two passes.
template <class T, int kFixed>
__global__ void __launch_bounds__(kThreads)
    norm_backward_kernel(const __grid_constant__ NormGradJob job) {
  auto& memory = shared<NormGradShared>();
  const int64_t token = block_index();
  const auto n = stream_count<kFixed>(job.extent.streams);
  if (thread_index() < n) {
    memory.pre[thread_index()] = pre_again(job.gates, job.saved, n, token, thread_index());
  }
  __syncthreads();
  float* const grad_mix = job.grad_mix.at<float>(token, 0, 0);
  const auto incoming = [&](int64_t column) {
    return widen(load(job.grad_u.at<T>(token, 0, column)));
  };
  float squares = 0;
  float along = 0;
  for_each_column(job.extent.width, [&](int64_t column) {
    const Floats<> mixed = widen(narrow<T>(mix_streams(
        n, [&](int64_t i) { return memory.pre[i]; },
        [&](int64_t i) { return load(job.x.at<T>(token, i, column)); })));
    accumulate(squares, mixed, mixed);
    accumulate(along, incoming(column) * read(job.norm.weight, 0, 0, column), mixed);
    store(grad_mix + column, narrow<float>(mixed));
  });
  const int64_t width = job.extent.true_width;
  const float factor = inverse_rms(sum_block(squares, memory.slots[0]), width, job.norm.eps);
  const float shrink =
      -(sum_block(along, memory.slots[1]) * factor * factor) * factor / static_cast<float>(width);
  for_each_column(job.extent.width, [&](int64_t column) {
    const Floats<> mixed = widen(load(grad_mix + column));
    const Floats<> scaled = factor * incoming(column);
    if (job.weight_terms) {
      store(job.weight_terms.at<float>(token, 0, column), narrow<float>(scaled * mixed));
    }
    Floats<> gradient = scaled * read(job.norm.weight, 0, 0, column);
    accumulate(gradient, shrink, mixed);
    store(grad_mix + column, narrow<float>(gradient));
  });
}

PLAIT_INLINE int64_t workspace_floats(int64_t n, const core::Variant& variant) {
  return 3 * n * n + lanes::tape_length(n, variant.iterations);
}

// What one thread needs to take a token back through Sinkhorn. Matrices of a fixed size are in
// registers. Others are in the workspace, as the driver would reserve a stack that large for every
// thread that the GPU can hold.
template <int kFixed>
class SinkhornWorkspace {
 public:
  PLAIT_DEVICE SinkhornWorkspace(float* all, int64_t n, const core::Variant& variant)
      : own_(all + (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * workspace_floats(n, variant)),
        entries_(kFixed > 0 ? kFixed * kFixed : n * n) {}

  PLAIT_DEVICE float* logits() { return kFixed > 0 ? held_ : own_; }
  PLAIT_DEVICE float* gradient() { return logits() + entries_; }

  // Turns comb's gradient into the logits'.
  PLAIT_DEVICE void run(auto n, const core::Variant& variant) {
    sinkhorn_backward_in_place(logits(), gradient(), n, variant, gradient() + entries_,
                               own_ + 3 * entries_);
  }

 private:
  float* own_;
  int64_t entries_;
  float held_[kFixed > 0 ? 3 * kFixed * kFixed : 1];
};

PLAIT_DEVICE float get_or_zero(const Numbers& numbers, int64_t token, int i, int j = 0) {
  return numbers ? *numbers.at<float>(token, i, j) : 0;
}

// One thread for each token.
template <int kFixed>
__global__ void gates_backward_kernel(const __grid_constant__ GatesGradJob job) {
  const auto streams = stream_count<kFixed>(job.extent.streams);
  const int n = static_cast<int>(streams);
  const Gates& gates = job.gates;
  for_each_item(job.extent.tokens, [&](int64_t token) {
    for (int i = 0; i < n; ++i) job.terms.pre(token)[i] = pre_again(gates, job.saved, n, token, i);
    job.terms.shrink(token) = 0;
    if (gates.logits == 0) return;

    const auto saved = [&](int row) { return *job.saved.at<float>(token, row, 0); };
    const auto logit = [&](int row) { return Affine(gates, n, row)(saved(row)); };
    const float inverse = saved(gates.logits);
    float* const for_parameters = job.parameter_terms + token * (gates.logits + 3);
    float along = 0;
    // Takes the gradients of one part's logits.
    const auto project_back = [&](int part, int rows, const float* gradient) {
      const float scale = get(gates.scale, 0, part);
      float for_scale = 0;
      for (int k = 0; k < rows; ++k) for_scale = fma(gradient[k], saved(part * n + k), for_scale);
      for (int k = 0; k < rows; ++k) {
        for_parameters[part * n + k] = gradient[k];
        job.terms.factors(token)[part * n + k] = gradient[k] * scale * inverse;
      }
      for_parameters[gates.logits + part] = for_scale;
      along = fma(for_scale, scale, along);
    };
    const auto slope = [&](int row) { return sigmoid(logit(row)) * sigmoid(-logit(row)); };

    SinkhornWorkspace<kFixed> workspace(job.workspace, n, gates.variant);
    float* const gradient = workspace.gradient();
    for (int i = 0; i < n; ++i) {
      gradient[i] =
          (get_or_zero(job.grad_pre, token, i) + get_or_zero(job.mix_dots, token, i)) * slope(i);
    }
    project_back(0, n, gradient);
    if (gates.logits > n) {
      for (int j = 0; j < n; ++j) {
        gradient[j] = get_or_zero(job.grad_post, token, j) * slope(n + j) * gates.variant.post_gain;
      }
      project_back(1, n, gradient);
    }
    if (gates.logits > 2 * n) {
      for (int k = 0; k < n * n; ++k) {
        workspace.logits()[k] = logit(2 * n + k);
        gradient[k] = get_or_zero(job.grad_comb, token, k / n, k % n);
      }
      workspace.run(streams, gates.variant);
      project_back(2, n * n, gradient);
    }
    job.terms.shrink(token) = -along * inverse * inverse_root(inverse, gates.variant) /
                              static_cast<float>(n * job.extent.true_width);
  });
}

template <int kFixed>
__global__ void sinkhorn_backward_kernel(const __grid_constant__ SinkhornGradJob job) {
  const auto n = stream_count<kFixed>(job.forward.streams);
  const core::Variant& variant = job.forward.variant;
  for_each_item(job.forward.tokens, [&](int64_t token) {
    SinkhornWorkspace<kFixed> workspace(job.workspace, n, variant);
    float* const gradient = workspace.gradient();
    get_all(job.forward.logits, token, n, n, workspace.logits());
    get_all(job.grad_comb, token, n, n, gradient);
    workspace.run(n, variant);
    for (int k = 0; k < n * n; ++k) put(job.grad_logits, token, k / n, k % n, gradient[k]);
  });
}

}  // namespace plait::cuda
