// Sinkhorn's iteration. Each lane holds another token, so no lane ever sees its neighbours.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/streams.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

// A line is a row or a column of the n-by-n matrix: n entries, `step` apart.
PLAIT_INLINE Vec sum_of_line(const Vec* line, auto n, int64_t step) {
  Vec sum = line[0];
  for (int64_t k = 1; k < n; ++k) sum += line[k * step];
  return sum;
}

// Returns what it divided by.
PLAIT_INLINE Vec normalise_line(Vec* line, auto n, int64_t step, Vec eps) {
  const Vec divisor = sum_of_line(line, n, step) + eps;
  const Vec factor = splat(1) / divisor;
  for (int64_t k = 0; k < n; ++k) line[k * step] *= factor;
  return divisor;
}

PLAIT_INLINE void subtract_largest(Vec* line, auto n, int64_t step) {
  Vec largest = line[0];
  for (int64_t k = 1; k < n; ++k) largest = larger(line[k * step], largest);
  for (int64_t k = 0; k < n; ++k) line[k * step] -= largest;
}

// The softmax of each row, plus eps, but for a factor in each column that the next step removes.
PLAIT_INLINE void softmax_rows(Vec* matrix, auto n, float eps) {
  Vec factors[PLAIT_MAX_STREAMS];
  for (int64_t i = 0; i < n; ++i) {
    subtract_largest(matrix + i * n, n, 1);
    Vec sum = {};
    for (int64_t j = 0; j < n; ++j) sum += exp_of_negative(matrix[i * n + j]);
    factors[i] = splat(1) / sum;
  }
  // Without eps a whole column can underflow. Lifting its largest entry to 1 prevents that.
  for (int64_t j = 0; j < n && eps == 0; ++j) subtract_largest(matrix + j, n, n);
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      matrix[i * n + j] = fma(exp_of_negative(matrix[i * n + j]), factors[i], splat(eps));
    }
  }
}

// Between the variant's order of logits and [source, target], either way.
PLAIT_INLINE void orient(Vec* matrix, auto n, const core::Variant& variant) {
  for (int64_t i = 0; i < n && variant.comb == PLAIT_COMB_SINKHORN_TRANSPOSED; ++i) {
    for (int64_t j = 0; j < i; ++j) {
      const Vec below = matrix[i * n + j];
      matrix[i * n + j] = matrix[j * n + i];
      matrix[j * n + i] = below;
    }
  }
}

// Turns oriented logits into comb, in place, and shows each line's divisor to `record`.
template <class Record>
PLAIT_INLINE void iterate(Vec* matrix, auto n, const core::Variant& variant, const Record& record) {
  const Vec eps = splat(variant.eps);
  const int64_t iterations = variant.iterations;
  softmax_rows(matrix, n, variant.eps);
  for (int64_t j = 0; j < n; ++j) record(normalise_line(matrix + j, n, n, eps));
  for (int64_t iteration = 1; iteration < iterations; ++iteration) {
    for (int64_t i = 0; i < n; ++i) record(normalise_line(matrix + i * n, n, 1, eps));
    for (int64_t j = 0; j < n; ++j) record(normalise_line(matrix + j, n, n, eps));
  }
}

inline void sinkhorn_lanes(Vec* matrix, int64_t streams, const core::Variant& variant) {
  with_streams(streams, [&](auto n) {
    orient(matrix, n, variant);
    iterate(matrix, n, variant, [](Vec /*divisor*/) {});
  });
}

// Moves a `height`-by-`width` matrix for each of `tokens`, at most kLanes, into the lanes. An
// absent one is zero.
inline void rows_to_lanes(const Rows& rows, Range tokens, int64_t height, int64_t width, Vec* to) {
  for (int64_t k = 0; k < height * width; ++k) to[k] = Vec{};
  for (int64_t lane = 0; lane < length(tokens) && rows.data != nullptr; ++lane) {
    for (int64_t i = 0; i < height; ++i) {
      const float* const row = rows.at(tokens.begin + lane, i);
      for (int64_t j = 0; j < width; ++j) to[i * width + j][lane] = row[j];
    }
  }
}

inline void lanes_to_rows(const Vec* from, Range tokens, int64_t height, int64_t width,
                          const Rows& rows) {
  for (int64_t lane = 0; lane < length(tokens); ++lane) {
    for (int64_t i = 0; i < height; ++i) {
      float* const row = rows.at(tokens.begin + lane, i);
      for (int64_t j = 0; j < width; ++j) row[j] = from[i * width + j][lane];
    }
  }
}

inline void sinkhorn(const SinkhornJob& job, Range tokens, float* scratch) {
  Vec* const matrix = reinterpret_cast<Vec*>(scratch);
  for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
    const Range batch = core::up_to(first, kLanes, tokens.end);
    rows_to_lanes(job.logits, batch, job.streams, job.streams, matrix);
    sinkhorn_lanes(matrix, job.streams, job.variant);
    lanes_to_rows(matrix, batch, job.streams, job.streams, job.comb);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
