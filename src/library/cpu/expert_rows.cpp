#include "cpu/expert_rows.h"

#include <cstring>
#include <numeric>

namespace plait::cpu {

ExpertRows::ExpertRows(const core::LinearCall& call)
    : rows_(call.out.shape.first(call.out.rank() - 1).product()),
      ends_(call.weight.codes.shape[0] + 1),
      uses_(call.experts && call.x.shape[-2] == 1 ? call.experts.shape[-1] : 1) {
  if (!call.experts) {
    std::iota(rows_.begin(), rows_.end(), 0);
    ends_[1] = std::ssize(rows_);
    return;
  }
  // Read once, so that another thread's writes cannot send a row astray.
  std::vector<int64_t> chosen(rows_.size());
  for (int64_t row = 0; int64_t& expert : chosen) {
    const std::byte* const from = call.experts.locate(row++, call.experts.rank());
    int32_t narrow = 0;
    std::memcpy(&narrow, from, sizeof narrow);
    expert = narrow;
    if (call.experts.dtype == PLAIT_INT64) std::memcpy(&expert, from, sizeof expert);
    core::require(expert >= -1 && expert < experts(), "experts holds ", expert, "; expected 0 to ",
                  experts() - 1, ", or -1 for none");
    ++ends_[expert + 1];
  }
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), int64_t{0});
  for (int64_t row = 0; const int64_t expert : chosen) rows_[ends_[expert + 1]++] = row++;
}

StoredWeight ExpertWeights::of(int64_t expert) const {
  const core::View& codes = codes_.view;
  const core::View& scales = scales_.view;
  const int64_t size = core::size_of(codes.dtype);
  const int64_t run_bytes = kRun * core::bits_of(weight_.format) / 8;
  static_assert(kRun == PLAIT_PANEL_COLUMNS);
  // A single block counts as whole groups of four runs, which AMX scales at once.
  const int64_t block_runs = weight_.block_columns >= weight_.whole_depth
                                 ? padded_runs(weight_.whole_depth)
                                 : weight_.block_columns / kRun;
  return {codes.locate(expert, 1),
          codes.shape[1],
          weight_.depth,
          codes.strides[1] * size,
          codes.panel_stride == 0 ? run_bytes : codes.panel_stride * size,
          scales && scales.count() > 0
              ? Rows{scales.locate(expert, 1), scales.dtype, scales.strides[1]}
              : Rows{},
          weight_.block_rows,
          block_runs,
          weight_.first_row % weight_.block_rows,
          weight_.first_column / kRun % block_runs};
}

}  // namespace plait::cpu
