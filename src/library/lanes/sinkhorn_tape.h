// What Sinkhorn's backward pass records as it runs the steps again.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace plait::lanes {

// An iteration can shrink an entry by n * n, and one that has underflowed cannot be walked back. So
// the matrix is recorded again before any has shrunk by more than 2^80.
PLAIT_INLINE int64_t iterations_between_records(int64_t n) { return n <= 4 ? 20 : 10; }

// For one token: each line's divisor in each iteration, and those matrices.
PLAIT_INLINE int64_t tape_length(int64_t n, int64_t iterations) {
  return 2 * n * iterations + (iterations - 1) / iterations_between_records(n) * n * n;
}

}  // namespace plait::lanes
