// The knobs by which a call is cut up and shared out. None of them can change a bit of a result.
#pragma once

#include <compare>
#include <cstdint>

namespace plait::core {

// Zero leaves a knob to the heuristics. A planner makes the best of any value, as a plan may have
// been found for another shape.
struct Plan {
  static constexpr int64_t kCachedStores = 1;
  static constexpr int64_t kStreamingStores = 2;

  // Of a matmul, or of the projection, whose rows are tokens.
  int64_t block_rows = 0;
  int64_t block_columns = 0;
  int64_t split_k = 0;
  int64_t workers = 0;

  // Of work that can be cut anywhere.
  int64_t blocks = 0;
  int64_t stores = 0;

  // Of a collective. plait_plan says what they mean.
  int64_t tile_rows = 0;
  int64_t tile_columns = 0;
  int64_t lag = 0;

  auto operator<=>(const Plan&) const = default;
};

constexpr int64_t knob_or(int64_t knob, int64_t automatic) { return knob > 0 ? knob : automatic; }

}  // namespace plait::core
