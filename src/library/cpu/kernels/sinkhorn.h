// Sinkhorn on a vector of tokens at a time.
#pragma once

#include "cpu/jobs.h"
#include "cpu/kernels/streams.h"
#include "cpu/simd/math.h"
#include "lanes/sinkhorn.h"

namespace plait::cpu::PLAIT_ISA {

inline void sinkhorn_lanes(Vec* matrix, int64_t streams, const core::Variant& variant) {
  with_streams(streams, [&](auto n) { sinkhorn_in_place(matrix, n, variant); });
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

inline void sinkhorn(const SinkhornJob& job, Range tokens, float* workspace) {
  Vec* const matrix = reinterpret_cast<Vec*>(workspace);
  for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
    const Range batch = core::up_to(first, kLanes, tokens.end);
    rows_to_lanes(job.logits, batch, job.streams, job.streams, matrix);
    sinkhorn_lanes(matrix, job.streams, job.variant);
    lanes_to_rows(matrix, batch, job.streams, job.streams, job.comb);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
