#include "comm/matrix.h"

#include "cpu/dispatch.h"
#include "cpu/launch.h"

namespace plait::comm {

using core::View;

Matrix::Matrix(const View& view, int64_t columns, const core::Executor& executor)
    : view_(view),
      columns_(columns),
      is_dense_(view.flat_stride(0, view.rank()) == 1),
      executor_(executor) {}

std::byte* Matrix::run_of(const Tile& tile, Range values) const {
  if (!is_dense_ || !view_.is_aligned() || length(values) == 0 ||
      (length(tile.rows) > 1 && length(tile.columns) < columns_)) {
    return nullptr;
  }
  const int64_t first = tile.rows.begin * columns_ + tile.columns.begin + values.begin;
  return view_.data + first * core::size_of(view_.dtype);
}

std::optional<View> Matrix::view_of(const Tile& tile) const {
  const std::optional<int64_t> stride = view_.flat_stride(0, view_.rank() - 1);
  if (!stride) return std::nullopt;
  const View whole = {view_.name, view_.data, view_.dtype, {}, {*stride, view_.strides[-1]}};
  return whole.part(tile.rows, tile.columns);
}

void Matrix::read(const Tile& tile, Range values, std::byte* dense) const {
  copy(tile, values, dense, false);
}

void Matrix::write(const Tile& tile, Range values, const std::byte* dense) const {
  copy(tile, values, const_cast<std::byte*>(dense), true);
}

void Matrix::copy(const Tile& tile, Range values, std::byte* dense, bool is_write) const {
  if (length(values) <= 0) return;
  const int64_t size = core::size_of(view_.dtype);
  const auto copy_run = [&](std::byte* own, int64_t stride, int64_t index, int64_t count) {
    const cpu::Strided ours = {own, view_.dtype, stride};
    const cpu::Strided theirs = {dense + (index - values.begin) * size, view_.dtype, 1};
    cpu::kernels().copy_row(is_write ? theirs : ours, is_write ? ours : theirs, count);
  };
  const auto copy_row = [&](int64_t row, Range columns, int64_t index) {
    const int64_t first = row * columns_ + columns.begin;
    if (is_dense_) return copy_run(view_.data + first * size, 1, index, length(columns));
    const int64_t last_axis = view_.shape[-1];
    for (int64_t done = 0; done < length(columns);) {
      const int64_t count =
          core::min(length(columns) - done, last_axis - (first + done) % last_axis);
      copy_run(view_.locate(first + done, view_.rank()), view_.strides[-1], index + done, count);
      done += count;
    }
  };
  const int64_t workers = cpu::workers_for(length(values) * size, executor_);
  executor_.for_each(workers, workers, [&](int64_t task, int64_t /*worker*/) {
    const Range share = core::share_of(length(values), workers, task, 32);
    const Range own = {values.begin + share.begin, values.begin + share.end};
    if (std::byte* const run = run_of(tile, own)) return copy_run(run, 1, own.begin, length(own));
    tile.for_each_run(own, copy_row);
  });
}

}  // namespace plait::comm
