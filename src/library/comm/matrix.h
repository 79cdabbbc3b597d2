// An array of any shape and layout, seen as a row-major matrix, and copies of parts of it.
#pragma once

#include "core/executor.h"
#include "core/range.h"
#include "core/view.h"

namespace plait::comm {

using core::Range;

// Part of a matrix. In an exchange buffer its rows follow each other with no gaps.
struct Tile {
  [[nodiscard]] int64_t count() const { return length(rows) * length(columns); }

  // Calls body(row, some columns, index) for each run of the values that have the indices `values`.
  template <class Body>
  void for_each_run(Range values, const Body& body) const {
    const int64_t width = length(columns);
    for (int64_t index = values.begin; index < values.end;) {
      const Range run = core::up_to(index % width, values.end - index, width);
      body(rows.begin + index / width, Range{columns.begin + run.begin, columns.begin + run.end},
           index);
      index += length(run);
    }
  }

  Range rows, columns;
};

class Matrix {
 public:
  Matrix(const core::View& view, int64_t columns, const core::Executor& executor);

  // Where those of the tile's values lie, if they follow each other in memory. Otherwise null.
  [[nodiscard]] std::byte* run_of(const Tile& tile, Range values) const;

  // The tile where it lies, if the columns are the last axis and one stride steps through the rows.
  [[nodiscard]] std::optional<core::View> view_of(const Tile& tile) const;

  // Between the tile's `values` and `dense`, which starts with the first of them.
  void read(const Tile& tile, Range values, std::byte* dense) const;
  void write(const Tile& tile, Range values, const std::byte* dense) const;

 private:
  void copy(const Tile& tile, Range values, std::byte* dense, bool is_write) const;

  const core::View& view_;
  int64_t columns_;
  bool is_dense_;
  const core::Executor& executor_;
};

}  // namespace plait::comm
