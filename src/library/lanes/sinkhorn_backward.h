// The gradient through the Sinkhorn steps that were run, which it runs again.
//
// It carries the gradient with respect to the entries' logarithms, h = y * dL/dy. A step that
// divides a line by its sum plus eps then just subtracts y * sum(h), and nothing can overflow.
// Multiplying by the recorded divisors walks the matrix itself back, so little else is kept.
#pragma once

#include "lanes/sinkhorn.h"
#include "lanes/sinkhorn_tape.h"

namespace PLAIT_LANES {

PLAIT_LANES_INLINE void unwind_line(Vec* line, Vec* gradient, auto n, int64_t step, Vec divisor) {
  const Vec total = -sum_of_line(gradient, n, step);
  for (int64_t k = 0; k < n; ++k) {
    gradient[k * step] = fma(line[k * step], total, gradient[k * step]);
    line[k * step] *= divisor;
  }
}

// Turns comb's gradient into the logits', in place. It overwrites `logits`. `matrix` has room for
// n * n values, and `tape` for lanes::tape_length.
PLAIT_LANES_INLINE void sinkhorn_backward_in_place(Vec* logits, Vec* gradient, auto n,
                                                   const core::Variant& variant, Vec* matrix,
                                                   Vec* tape) {
  transpose_if(variant.comb == PLAIT_COMB_SINKHORN_TRANSPOSED, logits, n);
  transpose_if(variant.comb == PLAIT_COMB_SINKHORN_BY_TARGET, gradient, n);
  for (int64_t k = 0; k < n * n; ++k) matrix[k] = logits[k];
  const int64_t period = lanes::iterations_between_records(n);
  iterate(
      matrix, n, variant, [&](Vec divisor) { *tape++ = divisor; },
      [&](int64_t iteration) {
        if (iteration % period != 0) return;
        for (int64_t k = 0; k < n * n; ++k) *tape++ = matrix[k];
      });

  for (int64_t k = 0; k < n * n; ++k) gradient[k] *= matrix[k];
  for (int64_t iteration = variant.iterations - 1; iteration >= 0; --iteration) {
    for (int64_t j = n - 1; j >= 0; --j) unwind_line(matrix + j, gradient + j, n, n, *--tape);
    for (int64_t i = n - 1; i >= 0 && iteration > 0; --i) {
      unwind_line(matrix + i * n, gradient + i * n, n, 1, *--tape);
    }
    if (iteration == 0 || iteration % period != 0) continue;
    for (int64_t k = n * n - 1; k >= 0; --k) matrix[k] = *--tape;
  }

  for (int64_t i = 0; i < n; ++i) {
    Vec* const softmax = matrix + i * n;
    for (int64_t j = 0; j < n; ++j) softmax[j] = clamp_logit(logits[i * n + j], variant);
    subtract_largest(softmax, n, 1);
    for (int64_t j = 0; j < n; ++j) softmax[j] = exp_of_negative(softmax[j]);
    normalise_line(softmax, n, 1, Vec{});
    for (int64_t j = 0; j < n && variant.eps != 0; ++j) {
      gradient[i * n + j] *= softmax[j] / (softmax[j] + splat(variant.eps));
    }
    unwind_line(softmax, gradient + i * n, n, 1, Vec{});
  }
  const Vec limit = splat(variant.comb_limit);
  for (int64_t k = 0; k < n * n; ++k)
    gradient[k] = maximum(logits[k], -logits[k]) > limit ? Vec{} : gradient[k];
  transpose_if(variant.comb == PLAIT_COMB_SINKHORN_TRANSPOSED, gradient, n);
}

}  // namespace PLAIT_LANES
