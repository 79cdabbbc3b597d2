// The RMS norm of one row, and its gradient.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/copy.h"
#include "cpu/simd/lane_sums.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

template <class A, class B>
float dot(const A* a, const B* b, int64_t width) {
  LaneSums total = {};
  // A strip at a time keeps the chains of additions short, for accuracy and for overlap.
  for (int64_t begin = 0; begin < width; begin += kStrip) {
    LaneDot sum;
    for_each_indexed_pair(core::up_to(begin, kStrip, width),
                          [&](int index, int64_t column, auto access) PLAIT_INLINE_LAMBDA {
                            sum.add(index, access.read(a + column), access.read(b + column));
                          });
    total += sum.lanes();
  }
  return sum_lanes(total);
}

template <class T>
void normalise_row(const T* x, T* out, int64_t width, const float* weight, float eps) {
  const Vec factor = splat(inverse_rms(dot(x, x, width), width, eps));
  for_each_pair({0, width}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    const Pair scaled = factor * access.read(x + column);
    access.write(out + column, weight == nullptr ? scaled : scaled * access.read(weight + column));
  });
}

// Turns the result's gradient into x's. `terms`, unless null, gets the row's part of the weight's.
template <class T>
void unnormalise_row(const T* x, int64_t width, const float* weight, float eps, float* grad,
                     float* terms) {
  const float factor = inverse_rms(dot(x, x, width), width, eps);
  for_each_pair({0, width}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    const Pair scaled = splat(factor) * access.read(grad + column);
    if (terms != nullptr) access.write(terms + column, scaled * access.read(x + column));
    access.write(grad + column, weight == nullptr ? scaled : scaled * access.read(weight + column));
  });
  const Vec shrink = splat(-(dot(grad, x, width) * factor) * factor / static_cast<float>(width));
  for_each_pair({0, width}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    access.write(grad + column, fma(shrink, access.read(x + column), access.read(grad + column)));
  });
}

inline void rms_norm(const NormJob& job, Range tokens) {
  core::with_type(job.x.dtype, [&]<class T>() {
    for (int64_t token = tokens.begin; token < tokens.end; ++token)
      normalise_row(job.x.at<T>(token), job.out.at<T>(token), job.width, job.weight, job.eps);
  });
}

inline void rms_norm_backward(const NormJob& job, Range tokens, float* workspace) {
  core::with_type(job.x.dtype, [&]<class T>() {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      convert(job.grad_out.at<T>(token), workspace, job.width);
      unnormalise_row(job.x.at<T>(token), job.width, job.weight, job.eps, workspace,
                      job.terms.data == nullptr ? nullptr : job.terms.at(token));
      if (job.out.data != nullptr) convert(workspace, job.out.at<T>(token), job.width);
    }
  });
}

inline void add_terms(const Rows& terms, int64_t tokens, Range columns, float* total) {
  for (int64_t first = 0; first < tokens; first += kTokenChunk) {
    const Range chunk = core::up_to(first, kTokenChunk, tokens);
    for_each_pair(columns, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
      Pair sum = {};
      for (int64_t token = chunk.begin; token < chunk.end; ++token)
        sum = sum + access.read(terms.at(token) + column);
      access.write(total + column, access.read(total + column) + sum);
    });
  }
}

}  // namespace plait::cpu::PLAIT_ISA
