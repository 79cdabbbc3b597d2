// A checked collective call, and the plan by which it is cut into rounds.
#pragma once

#include <cstdint>

#include "core/executor.h"
#include "core/view.h"

namespace plait::comm {

enum class Pattern : uint8_t { kAllReduce, kReduceScatter, kAllGather };

// plait_plan says what these mean. They change no bit of a result.
struct Plan {
  int64_t tile_rows = 0;
  int64_t tile_columns = 0;
  int64_t lag = 0;
};

// With b, the matmul of x and b is fused in. Shares are of x's first axis.
struct Call {
  const char* name;
  Pattern pattern;
  core::View x, b, bias, out;
  core::View gathered;      // all ranks' x, if that is wanted beside the product
  int64_t total_rows = -1;  // for a gather of uneven shares
  Plan plan;                // the knobs that the caller has set
};

}  // namespace plait::comm
