#include "cpu/packed_weight.h"

#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/launch.h"

namespace plait::cpu {
namespace {

int64_t groups_of(const WeightMatrix& weight) {
  return core::divide_up(weight.columns, kGroupColumns);
}

// Scales that columns share are few, and stay as they were stored.
bool packs_scales(const Scales& scales) { return scales.block_columns == 1; }

int64_t scale_rows_of(const WeightMatrix& weight) {
  return core::divide_up(weight.columns, weight.scales.block_columns);
}

int64_t codes_bytes(const WeightMatrix& weight) {
  return groups_of(weight) * runs_of(weight.depth) * cell_bytes(weight.format);
}

// `word_at(index)` is where a packed row has each word.
void unpack_row(const auto& word_at, const std::byte* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 4)
    std::memcpy(const_cast<std::byte*>(row) + at, word_at(at / 4), core::min(bytes - at, 4));
}

}  // namespace

int64_t packed_bytes(const WeightMatrix& stored) {
  const Scales& scales = stored.scales;
  const int64_t scale_bytes = packs_scales(scales) ? groups_of(stored) * scales.packed_group_bytes()
                                                   : scale_rows_of(stored) * scales.row_bytes();
  return codes_bytes(stored) + core::round_up(scale_bytes, core::kCacheLine);
}

WeightMatrix as_packed(const WeightMatrix& stored, const std::byte* memory) {
  WeightMatrix packed = stored;
  packed.data = memory;
  packed.layout = WeightLayout::kPacked;
  packed.line_stride = 0;
  packed.run_stride = cell_bytes(stored.format);
  packed.group_stride = runs_of(stored.depth) * packed.run_stride;
  if (Scales& scales = packed.scales; scales.blocks_across > 0) {
    scales.data = memory + codes_bytes(stored);
    scales.is_packed = packs_scales(scales);
    scales.stride = scales.is_packed ? scales.packed_group_bytes() : scales.row_bytes();
  }
  return packed;
}

void pack_weights(std::span<const WeightMatrix> stored, std::byte* memory,
                  const core::Context& context) {
  if (stored.empty() || stored[0].columns == 0) return;
  const ProductKernels& kernel = level_for_products(PLAIT_FP32).products;
  const int64_t bytes = packed_bytes(stored[0]);
  const auto pack = [&](Range matrices, Range columns, float* /*workspace*/) {
    for (int64_t index = matrices.begin; index < matrices.end; ++index) {
      const WeightMatrix& from = stored[index];
      const WeightMatrix to = as_packed(from, memory + index * bytes);
      auto* const scales = const_cast<std::byte*>(to.scales.data);
      for (int64_t column = columns.begin; column < columns.end; column += kGroupColumns) {
        kernel.pack_codes(from, column, const_cast<std::byte*>(to.cell(column, 0)));
        if (to.scales.is_packed)
          kernel.pack_scales(from, column, scales + column / kGroupColumns * to.scales.stride);
      }
      if (scales == nullptr || to.scales.is_packed || columns.begin > 0) continue;
      for (int64_t row = 0; row < scale_rows_of(from); ++row) {
        std::memcpy(scales + row * to.scales.stride, from.scales.data + row * from.scales.stride,
                    from.scales.row_bytes());
      }
    }
  };
  for_each_rectangle(std::ssize(stored), stored[0].columns, kGroupColumns,
                     2 * std::ssize(stored) * bytes, 0, context, pack);
}

void unpack_weight(const WeightMatrix& packed, const WeightMatrix& stored) {
  const int64_t run_words = run_bytes(packed.format) / 4;
  for (int64_t column = 0; column < packed.columns; ++column) {
    const auto code_word = [&](int64_t word) {
      return packed.cell(column, word / run_words) + word % run_words * core::kCacheLine +
             offset_in_cell(column % kGroupColumns, run_words);
    };
    unpack_row(code_word, stored.data + column * stored.line_stride,
               packed.depth * core::bits_of(packed.format) / 8);
  }
  const Scales& scales = packed.scales;
  for (int64_t row = 0; scales.data != nullptr && row < scale_rows_of(packed); ++row) {
    const auto scale_word = [&](int64_t word) {
      return scales.is_packed ? scales.data + row / kGroupColumns * scales.stride +
                                    4 * (word * kGroupColumns + row % kGroupColumns)
                              : scales.data + row * scales.stride + 4 * word;
    };
    unpack_row(scale_word, stored.scales.data + row * stored.scales.stride, scales.row_bytes());
  }
}

}  // namespace plait::cpu
