// What the matmul kernels are given.
//
// Every result is the same sum: K is cut into chunks, each chunk is summed from zero in one fixed
// order, and the chunks are added in order. Layouts, tiles, blocks and threads only decide who does
// which part.
#pragma once

#include "cpu/jobs.h"

namespace plait::cpu {

// a, or the transpose of b: [lines, K], aligned, with one axis adjacent.
struct Operand {
  const std::byte* data;
  int64_t stride;            // of the other axis, in elements
  bool is_along_k;           // which axis is adjacent
  int64_t panel_stride = 0;  // of a prepared b: from each kPanelUnit lines to the next
};

struct MatmulJob {
  plait_dtype dtype;
  Operand a, b;
  int64_t depth;      // K
  const float* bias;  // or null
  Rows out;
};

struct Block {
  Range rows, columns, chunks;
};

// Where a block's sums go, from its first row, column and chunk on. Rows have room for whole
// panels. With no chunk stride, the chunks are added up and the results written to the job's `out`.
struct Sums {
  float* data;
  int64_t row_stride;
  int64_t chunk_stride;
};

// Blocks start at multiples of this many columns, and are at most kMostBlockColumns wide.
inline constexpr int64_t kPanelUnit = PLAIT_PANEL_COLUMNS;
inline constexpr int64_t kMostBlockColumns = 256;
// A single row needs no panels, so its blocks can be wider.
inline constexpr int64_t kMostRowColumns = 4096;

// Up to this K, writing the result is most of the work.
inline constexpr int64_t kMostShallowDepth = 64;

// A sliced row's workspace has a float for each value of K, and this many more for each slice.
inline constexpr int64_t kSpareSliceFloats = 64;

// The matmul of one type on one instruction-set level.
struct MatmulKernels {
  int64_t chunk;
  int64_t tile_rows;
  int64_t workspace_floats;
  bool has_row_kernel;
  void (*multiply)(const MatmulJob& job, const Block& block, const Sums& sums, float* workspace);
  // Adds up `chunks` stored sums in order, into `out` if `is_last` and otherwise into the first.
  void (*add_chunks)(const MatmulJob& job, Range rows, Range columns, const Sums& sums,
                     int64_t chunks, bool is_last);
  // For one row, an fp32 result and a b along K. Null where there is no row kernel.
  void (*multiply_sliced_row)(const MatmulJob& job, Range columns, int64_t slices,
                              float* workspace);
};

}  // namespace plait::cpu
