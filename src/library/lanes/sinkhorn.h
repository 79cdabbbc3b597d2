// Sinkhorn's iteration, for every back end. Each lane holds another token, so no lane ever sees its
// neighbours.
//
// It follows a layer that defines PLAIT_LANES, a namespace with Vec, splat, fma, larger, reciprocal
// and exp_of_negative, and PLAIT_LANES_INLINE. On a GPU, Vec is one thread's float.
#pragma once

#include "core/calls.h"

namespace PLAIT_LANES {

// A line is a row or a column of the n-by-n matrix: n entries, `step` apart.
PLAIT_LANES_INLINE Vec sum_of_line(const Vec* line, auto n, int64_t step) {
  Vec sum = line[0];
  for (int64_t k = 1; k < n; ++k) sum += line[k * step];
  return sum;
}

// Returns what it divided by.
PLAIT_LANES_INLINE Vec normalise_line(Vec* line, auto n, int64_t step, Vec eps) {
  const Vec divisor = sum_of_line(line, n, step) + eps;
  const Vec factor = reciprocal(divisor);
  for (int64_t k = 0; k < n; ++k) line[k * step] *= factor;
  return divisor;
}

PLAIT_LANES_INLINE void subtract_largest(Vec* line, auto n, int64_t step) {
  Vec largest = line[0];
  for (int64_t k = 1; k < n; ++k) largest = maximum(line[k * step], largest);
  for (int64_t k = 0; k < n; ++k) line[k * step] -= largest;
}

PLAIT_LANES_INLINE Vec exp_of_twice(Vec half) { return exp_of_negative(half + half); }

// The softmax of each row, plus eps, but for a factor in each column that the next step removes.
// It holds the logits halved, so that no difference of two can overflow.
PLAIT_LANES_INLINE void softmax_rows(Vec* matrix, auto n, float eps) {
  Vec factors[PLAIT_MAX_STREAMS];
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < n; ++j) matrix[i * n + j] *= splat(0.5F);
    subtract_largest(matrix + i * n, n, 1);
    Vec sum = {};
    for (int64_t j = 0; j < n; ++j) sum += exp_of_twice(matrix[i * n + j]);
    factors[i] = reciprocal(sum);
  }
  // Without eps a whole column can underflow. Lifting its largest entry to 1 prevents that.
  for (int64_t j = 0; j < n && eps == 0; ++j) subtract_largest(matrix + j, n, n);
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      matrix[i * n + j] = fma(exp_of_twice(matrix[i * n + j]), factors[i], splat(eps));
    }
  }
}

PLAIT_LANES_INLINE void transpose_if(bool is_wanted, Vec* matrix, auto n) {
  for (int64_t i = 0; i < n && is_wanted; ++i) {
    for (int64_t j = 0; j < i; ++j) {
      const Vec below = matrix[i * n + j];
      matrix[i * n + j] = matrix[j * n + i];
      matrix[j * n + i] = below;
    }
  }
}

// A NaN stays.
PLAIT_LANES_INLINE Vec clamp_logit(Vec logit, const core::Variant& variant) {
  const Vec limit = splat(variant.comb_limit);
  return logit > limit ? limit : logit < -limit ? -limit : logit;
}

// Turns logits into a doubly stochastic matrix, in place, and shows each line's divisor to
// `record`. It calls `before` with the number of each iteration but the first.
template <class Record, class Before>
PLAIT_LANES_INLINE void iterate(Vec* matrix, auto n, const core::Variant& variant,
                                const Record& record, const Before& before) {
  const Vec eps = splat(variant.eps);
  const int64_t iterations = variant.iterations;
  for (int64_t k = 0; k < n * n; ++k) matrix[k] = clamp_logit(matrix[k], variant);
  softmax_rows(matrix, n, variant.eps);
  for (int64_t j = 0; j < n; ++j) record(normalise_line(matrix + j, n, n, eps));
  for (int64_t iteration = 1; iteration < iterations; ++iteration) {
    before(iteration);
    for (int64_t i = 0; i < n; ++i) record(normalise_line(matrix + i * n, n, 1, eps));
    for (int64_t j = 0; j < n; ++j) record(normalise_line(matrix + j, n, n, eps));
  }
}

PLAIT_LANES_INLINE void sinkhorn_in_place(Vec* matrix, auto n, const core::Variant& variant) {
  transpose_if(variant.comb == PLAIT_COMB_SINKHORN_TRANSPOSED, matrix, n);
  iterate(matrix, n, variant, [](Vec /*divisor*/) {}, [](int64_t /*iteration*/) {});
  transpose_if(variant.comb == PLAIT_COMB_SINKHORN_BY_TARGET, matrix, n);
}

}  // namespace PLAIT_LANES
