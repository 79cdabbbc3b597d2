// Sinkhorn's gradient, on a vector of tokens at a time.
#pragma once

#include "cpu/kernels/sinkhorn.h"
#include "lanes/sinkhorn_backward.h"

namespace plait::cpu::PLAIT_ISA {

PLAIT_INLINE int64_t sinkhorn_tape_vectors(int64_t n, int64_t iterations) {
  return n * n + lanes::tape_length(n, iterations);
}

inline void sinkhorn_backward_lanes(Vec* logits, Vec* gradient, int64_t streams,
                                    const core::Variant& variant, Vec* tape) {
  with_streams(streams, [&](auto n) {
    sinkhorn_backward_in_place(logits, gradient, n, variant, tape, tape + n * n);
  });
}

inline int64_t sinkhorn_backward_floats(int64_t streams, int64_t iterations) {
  return (2 * streams * streams + sinkhorn_tape_vectors(streams, iterations)) * kLanes;
}

inline void sinkhorn_backward(const SinkhornGradJob& job, Range tokens, float* workspace) {
  const int64_t n = job.forward.streams;
  Vec* const logits = reinterpret_cast<Vec*>(workspace);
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
