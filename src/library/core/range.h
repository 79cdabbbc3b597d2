// Half-open ranges of indices, and the arithmetic of cutting them up.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace plait::core {

struct Range {
  int64_t begin;
  int64_t end;
};

PLAIT_INLINE constexpr int64_t length(Range range) { return range.end - range.begin; }
PLAIT_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
PLAIT_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
PLAIT_INLINE constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

// The `size` indices from `begin`, or fewer where `limit` comes first.
PLAIT_INLINE constexpr Range up_to(int64_t begin, int64_t size, int64_t limit) {
  return {begin, min(begin + size, limit)};
}

// The blocks of `unit` indices that a range has some of.
PLAIT_INLINE constexpr Range units_touched(Range range, int64_t unit) {
  return {range.begin / unit, length(range) > 0 ? divide_up(range.end, unit) : range.begin / unit};
}

// Share `index` of [0, total) cut into `shares` near-equal parts, at multiples of `unit`.
PLAIT_INLINE constexpr Range share_of(int64_t total, int64_t shares, int64_t index,
                                      int64_t unit = 1) {
  const int64_t units = divide_up(total, unit);
  const int64_t each = units / shares;
  const int64_t extra = units % shares;
  const int64_t begin = index * each + min(index, extra);
  const int64_t end = begin + each + (index < extra ? 1 : 0);
  return {min(begin * unit, total), min(end * unit, total)};
}

}  // namespace plait::core
