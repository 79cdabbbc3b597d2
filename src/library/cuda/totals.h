// Sums in a fixed order, which take the place of atomics.
#pragma once

#include "cuda/jobs.h"
#include "cuda/queue.h"

namespace plait::cuda {

// An array [group][term][i][j] of fp32, with adjacent j.
struct Terms {
  const float* data;
  int64_t groups, terms, rows, columns;
  int64_t group_stride, term_stride, row_stride;
};

// to[group, i, j] = the sum over the terms. Does nothing if `to` is absent.
void add_up(Terms terms, const Numbers& to, Queue& queue);

// to[token, b, a] = the dot product of those streams of `b_rows` and `a_rows`. Where `is_static`,
// `to` has no token axis, and the sum runs over the tokens too.
struct Dots {
  Extent extent;  // of a_rows
  Rows a_rows, b_rows;
  int64_t b_streams;
  bool is_static = false;
};
void add_up(const Dots& dots, const Numbers& to, Queue& queue);

}  // namespace plait::cuda
