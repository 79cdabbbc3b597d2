#include "cpu/expert_rows.h"

#include <cstring>
#include <numeric>

#include "cpu/packed_weight.h"

namespace plait::cpu {

namespace {

int64_t expert_of(const core::LinearCall& call, int64_t row) {
  const std::byte* const from = call.experts.locate(row, call.experts.rank());
  int32_t narrow = 0;
  std::memcpy(&narrow, from, sizeof narrow);
  int64_t expert = narrow;
  if (call.experts.dtype == PLAIT_INT64) std::memcpy(&expert, from, sizeof expert);
  const int64_t experts = call.weight.codes.shape[0];
  core::require(expert >= -1 && expert < experts, "experts holds ", expert, "; expected 0 to ",
                experts - 1, ", or -1 for none");
  return expert;
}

}  // namespace

void require_experts(const core::LinearCall& call, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) expert_of(call, row);
}

ExpertRows::ExpertRows(const core::LinearCall& call, Range rows)
    : rows_(length(rows)),
      ends_(call.weight.codes.shape[0] + 1),
      uses_(call.experts && call.x.shape[-2] == 1 ? call.experts.shape[-1] : 1) {
  if (!call.experts) {
    std::iota(rows_.begin(), rows_.end(), rows.begin);
    ends_[1] = std::ssize(rows_);
    return;
  }
  // Read once, so that another thread's writes cannot send a row astray.
  std::vector<int64_t> chosen(rows_.size());
  for (int64_t row = rows.begin; int64_t& expert : chosen)
    ++ends_[(expert = expert_of(call, row++)) + 1];
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), int64_t{0});
  for (int64_t row = rows.begin; const int64_t expert : chosen) rows_[ends_[expert + 1]++] = row++;
}

WeightMatrix ExpertWeights::of(int64_t expert) const {
  const bool is_packed = weight_.packed != nullptr;
  const core::View& codes = is_packed ? weight_.codes : codes_.view;
  const core::View& scales = is_packed ? weight_.scales : scales_.view;
  const auto data_of = [&](const core::View& view) {
    return view.data == nullptr ? nullptr : view.locate(expert, 1);
  };
  const int64_t size = core::size_of(codes.dtype);
  const int64_t line_stride = codes.strides[1] * size;
  WeightMatrix matrix = {
      data_of(codes),
      weight_.format,
      WeightLayout::kAlongK,
      codes.shape[1],
      weight_.depth,
      line_stride,
      codes.panel_stride == 0 ? run_bytes(weight_.format) : codes.panel_stride * size,
      kGroupColumns * line_stride,
      {},
      weight_.first_column / kRun,
      runs_of(weight_.whole_depth)};
  if (scales && scales.count() > 0 && weight_.depth > 0) {
    const bool is_one_block = weight_.block_columns >= weight_.whole_depth;
    matrix.scales = {.data = data_of(scales),
                     .is_e8m0 = scales.dtype != PLAIT_FP32,
                     .stride = scales.strides[1] * core::size_of(scales.dtype),
                     .blocks_across = scales.shape[2],
                     .block_columns = weight_.block_rows,
                     .block_runs = is_one_block ? core::round_up(matrix.whole_runs, kQuadRuns)
                                                : weight_.block_columns / kRun};
  }
  return is_packed ? as_packed(matrix, weight_.packed + expert * packed_bytes(matrix)) : matrix;
}

}  // namespace plait::cpu
