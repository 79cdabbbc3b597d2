// An array of any shape and layout, seen as a row-major matrix, and copies of parts of it.
#pragma once

#include "core/executor.h"
#include "core/memory.h"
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

// An operand or result of a fused matmul, whose leading axes are the rows. Where no single stride
// steps through them, or the matmul would copy it again for every tile, it goes by way of a copy.
class Operand {
 public:
  Operand(const core::View& view, bool is_output, const core::Executor& executor);

  [[nodiscard]] core::View part(Range rows, Range columns) const {
    return matrix_.part(rows, columns);
  }
  [[nodiscard]] core::View rows(Range some) const { return part(some, {0, matrix_.shape[1]}); }
  // Of an output.
  void finish() const;

 private:
  const core::View& view_;
  const core::Executor& executor_;
  core::Buffer copy_;
  core::View matrix_;
};

}  // namespace plait::comm
