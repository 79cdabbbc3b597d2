// The gradients of a pre's parameters, summed over slabs of tokens.
//
// Threads share out the columns, never the tokens. Each sum then has one owner, who adds in the
// tokens' order: the bits do not depend on the threads, and nobody needs a copy of the totals.
#pragma once

#include <vector>

#include "core/executor.h"
#include "core/memory.h"
#include "cpu/jobs.h"

namespace plait::cpu {

class ParamGrads {
 public:
  // Points the job's terms at room for `slab` tokens.
  ParamGrads(const core::PreGradCall& call, int64_t slab, core::Workspace& workspace,
             PreGradJob& job);

  // Adds the terms that the kernels left for the slab's first `tokens`.
  void add(int64_t tokens, const core::Context& context);
  void store(const core::Executor& executor);

 private:
  void add_gate_terms(int64_t tokens, Range rows);

  const core::PreGradCall& call_;
  const PreGradJob& job_;
  OuterSumJob fn_;
  OuterSumJob norm_weight_;
  std::vector<double> base_;
  std::vector<double> scale_;  // for each row
};

}  // namespace plait::cpu
