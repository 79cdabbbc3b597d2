// The gradient through the Sinkhorn steps that were run, which it runs again.
//
// It carries the gradient with respect to the entries' logarithms, h = y * dL/dy. A step that
// divides a line by its sum plus eps then just subtracts y * sum(h), and nothing can overflow.
// Multiplying by the recorded divisors walks the matrix itself back, so only those are kept.
#pragma once

#include "cpu/kernels/sinkhorn.h"

namespace plait::cpu::PLAIT_ISA {

PLAIT_INLINE int64_t sinkhorn_tape_vectors(int64_t n, int64_t iterations) {
  return n * n + 2 * iterations * n;
}

PLAIT_INLINE void unwind_line(Vec* line, Vec* gradient, auto n, int64_t step, Vec divisor) {
  const Vec total = -sum_of_line(gradient, n, step);
  for (int64_t k = 0; k < n; ++k) {
    gradient[k * step] = fma(line[k * step], total, gradient[k * step]);
    line[k * step] *= divisor;
  }
}

// Turns comb's gradient into the logits', in place. It overwrites `logits`.
inline void sinkhorn_backward_lanes(Vec* logits, Vec* gradient, int64_t streams,
                                    const core::Variant& variant, Vec* tape) {
  with_streams(streams, [&](auto n) {
    orient(logits, n, variant);
    Vec* const matrix = tape;
    Vec* divisors = tape + n * n;
    for (int64_t k = 0; k < n * n; ++k) matrix[k] = logits[k];
    iterate(matrix, n, variant, [&](Vec divisor) { *divisors++ = divisor; });

    for (int64_t k = 0; k < n * n; ++k) gradient[k] *= matrix[k];
    for (int64_t iteration = variant.iterations - 1; iteration >= 0; --iteration) {
      for (int64_t j = n - 1; j >= 0; --j) unwind_line(matrix + j, gradient + j, n, n, *--divisors);
      for (int64_t i = n - 1; i >= 0 && iteration > 0; --i) {
        unwind_line(matrix + i * n, gradient + i * n, n, 1, *--divisors);
      }
    }

    for (int64_t i = 0; i < n; ++i) {
      Vec* const softmax = logits + i * n;
      subtract_largest(softmax, n, 1);
      for (int64_t j = 0; j < n; ++j) softmax[j] = exp_of_negative(softmax[j]);
      normalise_line(softmax, n, 1, Vec{});
      for (int64_t j = 0; j < n && variant.eps != 0; ++j) {
        gradient[i * n + j] *= softmax[j] / (softmax[j] + splat(variant.eps));
      }
      unwind_line(softmax, gradient + i * n, n, 1, Vec{});
    }
    orient(gradient, n, variant);
  });
}

inline int64_t sinkhorn_backward_floats(int64_t streams, int64_t iterations) {
  return (2 * streams * streams + sinkhorn_tape_vectors(streams, iterations)) * kLanes;
}

inline void sinkhorn_backward(const SinkhornGradJob& job, Range tokens, float* scratch) {
  const int64_t n = job.forward.streams;
  Vec* const logits = reinterpret_cast<Vec*>(scratch);
  Vec* const gradient = logits + n * n;
  for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
    const Range batch = core::up_to(first, kLanes, tokens.end);
    rows_to_lanes(job.forward.logits, batch, n, n, logits);
    rows_to_lanes(job.grad_comb, batch, n, n, gradient);
    sinkhorn_backward_lanes(logits, gradient, n, job.forward.variant, gradient + n * n);
    lanes_to_rows(gradient, batch, n, n, job.grad_logits);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
