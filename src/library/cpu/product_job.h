// What the kernels of `matmul` and `linear` are given: out[M, N] = x[M, K] * weight[N, K]^T.
//
// Every result is the same sum, on every level but `portable`:
//  1. K is cut into runs of 32, and the runs into eight slices, as evenly as can be.
//  2. A run's even columns are summed in order from zero, by fp32 multiply-adds, and so are its odd
//     ones. The two sums are added. AMX does just that. It cannot take fp32 or fp16 weights, and
//     for those a whole quad is summed in order, which is faster. A quad is a slice's share of runs
//     4q to 4q + 3.
//  3. A slice adds up those sums in order, each times its scale. Where every quad has one scale,
//     a quad's sums are added first.
//  4. The slices are added in pairs, as eight ranks would be, and then the bias.
//
// Layouts, tiles, blocks and threads only decide who does which part.
#pragma once

#include "cpu/jobs.h"

namespace plait::cpu {

using core::kRun;
using core::WeightFormat;

inline constexpr int kSlices = 8;
inline constexpr int kMostTreeSlices = 64;
inline constexpr int kQuadRuns = 4;

PLAIT_INLINE constexpr bool sums_whole_quads(WeightFormat format) {
  return format < WeightFormat::kBf16;
}

// A column is a column of the result, and so a row of the weight. The kernels take them in groups.
inline constexpr int64_t kGroupColumns = PLAIT_PANEL_COLUMNS;
// The most that one task takes of x, and multiplies by at a time.
inline constexpr int64_t kMostTaskRows = 1056;
inline constexpr int64_t kBlockColumns = 256;

// An empty K is one run of no values.
PLAIT_INLINE constexpr int64_t runs_of(int64_t depth) {
  return depth == 0 ? 1 : core::divide_up(depth, kRun);
}

// Of one column of a weight. A word is 32 bits.
PLAIT_INLINE constexpr int64_t run_bytes(WeightFormat format) {
  return kRun * core::bits_of(format) / 8;
}

// A cell is one run of one group of columns.
PLAIT_INLINE constexpr int64_t cell_bytes(WeightFormat format) {
  return kGroupColumns * run_bytes(format);
}

enum class WeightLayout : uint8_t {
  kAlongK,  // a cell has a line of adjacent values for each column, as in a stored [N, K]
  kAlongN,  // or for each value of K, as in a stored [K, N]
  // A cell is two panels of 16 columns. A panel has a cache line for each word of the run, in which
  // the columns' words stand side by side. So a vector's lanes are columns, whatever its width.
  kPacked,
};

inline constexpr int64_t kPanelColumns = 16;
inline constexpr int64_t kLineBytes = 4 * kPanelColumns;

// Where a column's first word is in a packed cell, whose runs have so many words.
PLAIT_INLINE constexpr int64_t offset_in_cell(int64_t column, int64_t run_words) {
  return (column & kPanelColumns) * 4 * run_words + (column & (kPanelColumns - 1)) * 4;
}

// One for each block of the weight.
struct Scales {
  const std::byte* data = nullptr;
  bool is_e8m0 = false;  // or else fp32
  // Packed scales are [groups, words, 32 columns]. Stored ones are [blocks down, blocks across].
  bool is_packed = false;
  int64_t stride = 0;  // of the first axis, in bytes
  int64_t blocks_across = 0;
  int64_t block_columns = 1, block_runs = 1;
  int64_t skipped_columns = 0;  // of the first block, where the weight is part of a larger one

  [[nodiscard]] PLAIT_INLINE int64_t row_bytes() const { return blocks_across * (is_e8m0 ? 1 : 4); }
  [[nodiscard]] PLAIT_INLINE int64_t packed_group_bytes() const {
    return kGroupColumns * core::round_up(row_bytes(), 4);
  }
};

struct WeightMatrix {
  const std::byte* data;
  WeightFormat format;
  WeightLayout layout;
  int64_t columns, depth;                         // N and K
  int64_t line_stride, run_stride, group_stride;  // in bytes
  Scales scales;
  // Where it is some of K of a wider product, whose slices it keeps.
  int64_t first_run, whole_runs;
  int slices = kSlices;  // or up to kMostTreeSlices, for several products that are added in pairs

  [[nodiscard]] PLAIT_INLINE const std::byte* cell(int64_t column, int64_t run) const {
    return data + column / kGroupColumns * group_stride + run * run_stride;
  }
};

// Rows of adjacent values, which lie a stride apart or wherever `offsets` says.
struct RowList {
  std::byte* data = nullptr;
  plait_dtype dtype = PLAIT_FP32;
  int64_t stride = 0;                // in elements
  const int64_t* offsets = nullptr;  // too

  [[nodiscard]] PLAIT_INLINE int64_t offset_of(int64_t row) const {
    return offsets == nullptr ? row * stride : offsets[row];
  }
  template <class T>
  [[nodiscard]] PLAIT_INLINE T* at(int64_t row) const {
    return reinterpret_cast<T*>(data) + offset_of(row);
  }
};

// What becomes of a sum: out = (sum + bias) * silu(gate) + residual. Each part may be absent.
struct Epilogue {
  RowList out;
  const float* bias = nullptr;
  RowList gate{};      // fp32
  float limit = 0;     // unless 0, on the size of the first factor, and on the gate from above
  RowList residual{};  // of out's type. Never out itself, as a task may have to start again
};

struct ProductJob {
  RowList x;
  int64_t rows;
  WeightMatrix weight;
  Epilogue epilogue;
  int64_t x_depth_stride = 0;  // unless 0, x is transposed: its rows are adjacent, and K is not
};

// One task's share. Its columns start a group, and its runs are whole subtrees of the slices.
struct ProductTask {
  Range rows, columns, runs;
};

struct ProductKernels {
  int64_t tile_rows;
  int64_t (*workspace_floats)(const WeightMatrix& weight, int64_t task_rows);
  void (*multiply)(const ProductJob& job, const ProductTask& task, float* workspace);

  // These two pack the group that starts at `column`, of a weight that is stored along K.
  void (*pack_codes)(const WeightMatrix& weight, int64_t column, std::byte* to);
  void (*pack_scales)(const WeightMatrix& weight, int64_t column, std::byte* to);
  // Writes some runs of that group, times their scales, as rows of `to`. It takes any layout but
  // kAlongN, and the workspace of a task with one row.
  void (*widen)(const WeightMatrix& weight, int64_t column, Range runs, const Rows& to,
                float* workspace);
};

// A faster way for bf16 activations, with the same bits and the same workspace.
struct BFloat16Product {
  int64_t tile_rows = 0;
  // Returns false, having perhaps written some results, if it leaves the task to the usual kernel.
  bool (*multiply)(const ProductJob& job, const ProductTask& task, float* workspace) = nullptr;
};

}  // namespace plait::cpu
