// The mean of the streams with a gate for each element, and its gradient.
#pragma once

#include "cpu/jobs.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

PLAIT_INLINE Pair sigmoid(Pair logits) { return {sigmoid(logits.low), sigmoid(logits.high)}; }

inline void gated_mix(const GatedMixJob& job, Range tokens, Range columns) {
  const Vec share = splat(1 / static_cast<float>(job.streams));
  core::with_type(job.x.dtype, [&]<class T>() {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      T* const u = job.u.at<T>(token);
      map_columns(columns, u, false, [&, job](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
        Pair sum = {};
        for (int64_t i = 0; i < job.streams; ++i) {
          sum = fma(sigmoid(access.read(job.logits.at<T>(token, i) + column)),
                    access.read(job.x.at<T>(token, i) + column), sum);
        }
        access.write(u + column, share * sum);
      });
    }
  });
}

inline void gated_mix_backward(const GatedMixJob& job, Range tokens, Range columns) {
  const Vec share = splat(1 / static_cast<float>(job.streams));
  core::with_type(job.x.dtype, [&]<class T>() {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const T* const grad_u = job.u.at<T>(token);
      for (int64_t i = 0; i < job.streams; ++i) {
        map_columns(columns, grad_u, false,
                    [&, job](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
                      const Pair logits = access.read(job.logits.at<T>(token, i) + column);
                      const Pair grad_x = share * access.read(grad_u + column) * sigmoid(logits);
                      if (job.grad_x.data != nullptr)
                        access.write(job.grad_x.at<T>(token, i) + column, grad_x);
                      if (job.grad_logits.data == nullptr) return;
                      access.write(job.grad_logits.at<T>(token, i) + column,
                                   grad_x * sigmoid(splat(-1) * logits) *
                                       access.read(job.x.at<T>(token, i) + column));
                    });
      }
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
