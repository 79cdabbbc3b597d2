// Widens a quantised or packed weight to its values, for the gradient of x.
#pragma once

#include "cpu/kernels/copy.h"
#include "cpu/kernels/product/blocking.h"
#include "cpu/kernels/product/pack_weights.h"
#include "cpu/kernels/product/scales.h"

namespace plait::cpu::PLAIT_ISA {

inline void widen(const WeightMatrix& weight, int64_t column, Range runs, const Rows& to,
                  float* workspace) {
  const WorkspaceLayout layout(weight, 1);
  const auto bytes_at = [&](int64_t floats) {
    return reinterpret_cast<std::byte*>(workspace + floats);
  };
  const GroupScales scales = scales_of_group(weight, column, bytes_at(layout.scales));
  const int64_t columns = core::min(weight.columns - column, kGroupColumns);
  const int64_t block_runs = weight.scales.block_runs;
  Prefetcher idle;
  for (int64_t run = runs.begin; run < runs.end; ++run) {
    const std::byte* cell = weight.cell(column, run);
    if (weight.layout == WeightLayout::kAlongK) {
      // A strip's runs are packed together.
      const int64_t within = (run - runs.begin) % strip_runs(weight.format);
      std::byte* const strip = bytes_at(layout.undecoded);
      if (within == 0) {
        with_format(weight.format, [&]<WeightFormat kFormat>() {
          pack_along_k<kFormat>(weight, column, core::up_to(run, strip_runs(kFormat), runs.end),
                                strip, idle);
        });
      }
      cell = strip + within * cell_bytes(weight.format);
    }
    std::byte* const values = bytes_at(layout.cells);
    Fp32Unit::decode(weight.format, {cell, 0, values, 1, columns, nullptr, idle});
    float rows[kGroupColumns][kRun];
    for (int64_t first = 0; first < columns; first += kLanes) {
      const int64_t block = (run + weight.first_run % block_runs) / block_runs;
      const Vec scale = scales.data == nullptr ? splat(1) : scales.at(block, first);
      const std::byte* const lines = values + offset_in_cell(first, kRun);
      for (int64_t k = 0; k < kRun; k += kLanes) {
        for_each_word_across(
            [&](int i) PLAIT_INLINE_LAMBDA { return lines + (k + i) * kLineBytes; }, sizeof(Vec),
            [&](int64_t j, Vec along_k)
                PLAIT_INLINE_LAMBDA { store_one(rows[first + j] + k, along_k * splat(scale[j])); });
      }
    }
    core::with_type(to.dtype, [&]<class T>() {
      for (int64_t j = 0; j < columns; ++j) {
        convert(rows[j], to.at<T>(column + j) + (run - runs.begin) * kRun,
                core::min(weight.depth - run * kRun, kRun));
      }
    });
  }
}

}  // namespace plait::cpu::PLAIT_ISA
