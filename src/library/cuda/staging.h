// Brings operands of any layout to kernels that handle only one. Nearly every operand is used where
// it lies. The others pass through a copy.
#pragma once

#include <utility>
#include <vector>

#include "core/view.h"
#include "cuda/jobs.h"
#include "cuda/queue.h"

namespace plait::cuda {

// Copies an array of any layout into `to`, which has its shape and type.
void copy_array(const core::View& from, const core::View& to, const Queue& queue);

// Whether the last axis is adjacent, and every row starts on a 16-byte boundary.
bool has_aligned_rows(const core::View& view);

// Of streams [..., n, D].
Extent extent_of(const core::View& streams);

class Staging {
 public:
  // The first `token_axes` axes of every operand are the tokens. One or two follow.
  Staging(Queue& queue, int token_axes) : queue_(queue), token_axes_(token_axes) {}

  // An absent view gives an absent operand.
  Rows read_rows(const core::View& view) { return rows(view, false); }
  Rows write_rows(const core::View& view) { return rows(view, true); }
  Numbers read_numbers(const core::View& view) { return numbers(view, false); }
  Numbers write_numbers(const core::View& view) { return numbers(view, true); }

  // Always a copy, for an input that the kernel is about to overwrite.
  Rows copy_rows(const core::View& view) { return as_rows(stage(view, false)); }

  // Copies the outputs that were staged to where they belong.
  void finish() const;

 private:
  Rows rows(const core::View& view, bool is_output);
  Numbers numbers(const core::View& view, bool is_output);
  [[nodiscard]] Rows as_rows(const core::View& view) const;
  core::View stage(const core::View& view, bool is_output);

  Queue& queue_;
  int token_axes_;
  std::vector<std::pair<core::View, core::View>> outputs_;  // from, to
};

}  // namespace plait::cuda
