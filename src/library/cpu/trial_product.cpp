#include "cpu/trial_product.h"

#include <vector>

#include "core/float_mode.h"
#include "core/memory.h"

namespace plait::cpu {

bool has_the_same_bits(const BFloat16Product& unit, const ProductKernels& reference) {
  // Two runs in each slice, and exponents far enough apart that most additions round.
  constexpr int64_t kRows = 20, kDepth = 2 * kSlices * kRun;
  std::vector<uint16_t> values(kGroupColumns * kDepth);
  for (uint32_t state = 1; uint16_t& value : values) {
    state = state * 1664525 + 1013904223;
    value = static_cast<uint16_t>((state >> 16 & 0x87ff) | 0x3800);
  }
  auto* const bytes = reinterpret_cast<std::byte*>(values.data());
  const WeightMatrix weight = {bytes,
                               WeightFormat::kBf16,
                               WeightLayout::kAlongK,
                               kGroupColumns,
                               kDepth,
                               2 * kDepth,
                               2 * kRun,
                               0,
                               {},
                               0,
                               runs_of(kDepth)};
  const auto job_into = [&](std::vector<float>& out) {
    out.resize(kRows * kGroupColumns);
    return ProductJob{{bytes + 2 * kRun, PLAIT_BF16, kDepth},
                      kRows,
                      weight,
                      {{reinterpret_cast<std::byte*>(out.data()), PLAIT_FP32, kGroupColumns}}};
  };
  const ProductTask task = {{0, kRows}, {0, kGroupColumns}, {0, runs_of(kDepth)}};
  const core::Buffer memory = core::allocate(4 * reference.workspace_floats(weight, kRows));
  auto* const workspace = reinterpret_cast<float*>(memory.get());
  const core::DefaultFloatMode mode;
  std::vector<float> expected, got;
  reference.multiply(job_into(expected), task, workspace);
  return unit.multiply(job_into(got), task, workspace) && got == expected;
}

}  // namespace plait::cpu
