// Brings operands of any layout to kernels that handle only one.
//
// Kernels want adjacent, aligned elements and one stride from token to token. Nearly every operand
// has that, and is used where it lies. The others pass through a buffer, a slab of tokens at a
// time, so that memory does not grow with the batch.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/executor.h"
#include "core/memory.h"
#include "core/view.h"
#include "cpu/jobs.h"

namespace plait::cpu {

// Copies an array of any layout into `to`, which has its shape.
void copy_array(const core::View& from, const core::View& to, const core::Executor& executor);

// Rounds the first of `totals` into `to`, unless that is absent.
void store_totals(const std::vector<double>& totals, const core::View& to,
                  const core::Executor& executor);

// A vector as adjacent fp32, copied into `workspace` if need be. Null if it is absent.
const float* as_fp32(const core::View& view, core::Workspace& workspace,
                     const core::Executor& executor);

// `weights` itself if the kernels can use it and a copy would not pay for itself over `tokens`;
// otherwise a copy in `workspace`. Widening is exact, so the bits are the same either way.
core::View weights_for(const core::View& weights, int64_t tokens, core::Workspace& workspace,
                       const core::Executor& executor);

// An array whose last axis is adjacent and aligned: the given one, or else a copy of it all.
class AdjacentRows {
 public:
  AdjacentRows(const core::View& given, const core::Executor& executor, bool is_input = true);

  core::View view;

 private:
  core::Buffer copy_;
};

class Staging {
 public:
  // The first `token_axes` axes of `like`, and of every operand, are the tokens. One or two follow.
  Staging(const core::View& like, int token_axes, const core::Executor& executor);

  // Each of these keeps `rows` pointing at the current slab of `view`, unless that is absent.
  void read(Rows& rows, const core::View& view) { add(rows, view, view.dtype, false); }
  void read_as_fp32(Rows& rows, const core::View& view) { add(rows, view, PLAIT_FP32, false); }
  void write(Rows& rows, const core::View& view) { add(rows, view, view.dtype, true); }
  void write_from_fp32(Rows& rows, const core::View& view) { add(rows, view, PLAIT_FP32, true); }

  // A vector that all tokens share.
  const float* shared_vector(const core::View& view) {
    return as_fp32(view, workspace_, executor_);
  }

  // Calls body(tokens) for each slab. The rows number a slab's tokens from zero. A slab has
  // `slab` tokens if that is given, and otherwise all that the buffers allow.
  template <class Body>
  void for_each_slab(const Body& body, int64_t slab = 0) {
    slab = make_buffers(slab);
    for (int64_t first = 0; first < tokens_; first += slab) {
      const Range tokens = core::up_to(first, slab, tokens_);
      enter(tokens);
      body(length(tokens));
      transfer(tokens, true);
    }
  }

  [[nodiscard]] int64_t tokens() const { return tokens_; }
  core::Workspace& workspace() { return workspace_; }

 private:
  struct Operand {
    Rows* rows;
    const core::View* view;
    bool is_output;
    bool is_buffered;
  };

  void add(Rows& rows, const core::View& view, plait_dtype dtype, bool is_output);
  static bool has_usable_rows(const core::View& view, plait_dtype dtype);
  [[nodiscard]] Rows rows_of(const core::View& view, int64_t token_stride) const;
  // Where only the token axes are out of order, and the last is long, each run along it is a slab
  // that needs no buffer. Returns its length, or 0.
  int64_t unbuffer_runs();
  int64_t make_buffers(int64_t slab);
  void enter(Range tokens);
  void transfer(Range tokens, bool outputs) const;
  void transfer_token(const Operand& operand, int64_t token, int64_t slot) const;

  int token_axes_;
  int64_t tokens_;
  const core::Executor& executor_;
  core::Workspace workspace_;
  std::array<Operand, 24> operands_{};
  int count_ = 0;
  int64_t buffered_bytes_ = 0;  // for each token
};

}  // namespace plait::cpu
