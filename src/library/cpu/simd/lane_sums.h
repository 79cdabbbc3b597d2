// Sums along a row that have the same bits on every level.
//
// Such a sum is kept in 16 lanes, however many vectors that takes. Lane l adds columns l, l + 16,
// ... in order. At the end each lane is added to its neighbour, and so on until one is left.
#pragma once

#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int kSumLanes = 16;
inline constexpr int kSumParts = kSumLanes / kLanes;

struct LaneSums {
  PLAIT_INLINE void operator+=(const LaneSums& more) {
    PLAIT_UNROLL
    for (int part = 0; part < kSumParts; ++part) parts[part] += more.parts[part];
  }

  Vec parts[kSumParts];
};

// Adds neighbours in a list of kCount vectors until one vector is left.
template <int kCount>
PLAIT_INLINE Vec fold(const Vec* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return add_neighbours(fold<kCount / 2>(vectors), fold<kCount / 2>(vectors + kCount / 2));
  }
}

PLAIT_INLINE float sum_lanes(Vec vector) {
  for (int64_t left = kLanes; left > 1; left /= 2) vector = add_neighbours(vector, vector);
  return vector[0];
}

PLAIT_INLINE float sum_lanes(const LaneSums& sums) {
  return sum_lanes(fold<kSumParts>(sums.parts));
}

// Lane i of the result is sum_lanes(sums[i]).
PLAIT_INLINE Vec sum_each(const LaneSums* sums) {
  return fold<kSumLanes>(reinterpret_cast<const Vec*>(sums));
}

// Like for_each_pair, with body(index, column, access). The pair is vectors `index` and `index + 1`
// of a run of 32 columns. That is a constant once the body is inlined, so sums stay in registers.
template <class Body>
PLAIT_INLINE void for_each_indexed_pair(Range columns, const Body& body) {
  int64_t column = columns.begin;
  for (; column + 2 * kSumLanes <= columns.end; column += 2 * kSumLanes) {
    PLAIT_UNROLL
    for (int index = 0; index < 2 * kSumParts; index += 2)
      body(index, column + index * kLanes, FullAccess{});
  }
  PLAIT_UNROLL
  for (int index = 0; index < 2 * kSumParts; index += 2, column += kPairLanes) {
    if (column < columns.end)
      body(index, column, TailAccess{core::min(columns.end - column, kPairLanes)});
  }
}

// A dot product whose runs of 16 columns take turns with two sums, to hide the adder's latency.
class LaneDot {
 public:
  PLAIT_INLINE void add(int index, Pair a, Pair b) {
    sums_[index] = fma(a.low, b.low, sums_[index]);
    sums_[index + 1] = fma(a.high, b.high, sums_[index + 1]);
  }

  [[nodiscard]] PLAIT_INLINE LaneSums lanes() const {
    LaneSums both;
    PLAIT_UNROLL
    for (int part = 0; part < kSumParts; ++part)
      both.parts[part] = sums_[part] + sums_[kSumParts + part];
    return both;
  }

 private:
  Vec sums_[2 * kSumParts] = {};
};

}  // namespace plait::cpu::PLAIT_ISA
