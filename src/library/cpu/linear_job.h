// What the kernels of `linear` are given.
//
// Every result is the same sum, on every level but `portable`:
//  1. K is cut into runs of 32, the smallest block that a scale can have. A run is summed from zero
//     by fp32 multiply-adds, in an order that follows from the weight's format.
//  2. The runs are cut into eight slices, as evenly as can be. A slice adds up its runs in order,
//     each times its scale.
//  3. The slices are added in pairs, as eight ranks would be, and then the bias.
//
// With bf16 activations, `amx` has its own order within a run, and scales up to four runs at once.
#pragma once

#include <array>

#include "cpu/jobs.h"

namespace plait::cpu {

using core::kRun;
inline constexpr int kSlices = 8;

PLAIT_INLINE constexpr int64_t runs_of(int64_t depth) {
  return depth == 0 ? 1 : core::divide_up(depth, kRun);
}
// Zeros pad a packed row to this many.
PLAIT_INLINE constexpr int64_t padded_runs(int64_t depth) {
  return core::round_up(runs_of(depth), 4);
}

// A whole product has eight. A part of one has the least subtree that holds its runs.
struct Slices {
  int count;
  std::array<int64_t, kSlices + 1> first_runs;
};

// One matrix [N, K] as it is stored. A run's values are adjacent.
struct StoredWeight {
  const std::byte* data;
  int64_t rows, depth;
  int64_t row_bytes, run_bytes;  // from one to the next
  Rows scales;                   // fp32 or e8m0, or absent. A row of blocks is a token
  int64_t block_rows, block_runs;
  int64_t skipped_rows, skipped_runs;  // of the first block, where this is part of a larger matrix
};

struct LinearJob {
  StoredWeight weight;
  int64_t runs;
  Slices slices;
  const uint8_t* slice_of_run;  // and of the runs that pad K
  const float* packed;          // x, in tiles of rows
  std::byte* const* out;        // for each row
  plait_dtype out_dtype;
  const float* bias;  // or null
};

inline constexpr int64_t kLinearBlockColumns = 128;  // that are decoded at once, for many rows
inline constexpr int64_t kMostLinearRows = 528;      // of one task
inline constexpr int64_t kWidenedSpare = 128;        // floats, after a row that is being widened

// The kernels for one format of weights, on one level. Those with two values in a word take bf16
// activations alone. They may return false if a value is so small that they could flush a product.
struct LinearKernels {
  int64_t tile_rows;
  int64_t (*row_floats)(int64_t depth);  // of packed activations
  int64_t (*workspace_floats)(int64_t rows);
  // Lays out one tile, run by run.
  bool (*pack)(const std::byte* const* rows, plait_dtype dtype, int64_t height, int64_t depth,
               float* packed);
  bool (*multiply)(const LinearJob& job, int64_t rows, Range columns, float* workspace);
  // Writes columns `k` of some rows, times their scales. `k` starts a run. `workspace` takes a row.
  void (*widen)(const StoredWeight& weight, Range rows, Range k, const Rows& to, float* workspace);
};

using LinearKernelTable = std::array<LinearKernels, core::kWeightFormats>;

}  // namespace plait::cpu
