// The simplest loops that reach the machine's limits, to measure the kernels against.
#pragma once

#include "cpu/simd/lane_sums.h"

namespace plait::cpu::PLAIT_ISA {

// Both memory probes walk `ways` parts of the buffer side by side: one sequential stream does not
// fill every core's share of the memory system.
inline constexpr int64_t kProbeStep = 64;

inline float probe_read(const float* data, int64_t count, int64_t ways) {
  Vec sums[kProbeStep / kLanes] = {};
  for (int64_t at = 0; at < count / ways; at += kProbeStep) {
    for (int64_t way = 0; way < ways; ++way) {
      const float* const from = data + way * (count / ways) + at;
      for (int64_t k = 0; k < kProbeStep / kLanes; ++k) sums[k] += load(from + k * kLanes);
    }
  }
  float total = 0;
  for (const Vec sum : sums) total += sum_lanes(sum);
  return total;
}

inline void probe_copy(const float* from, float* to, int64_t count, int64_t ways,
                       bool bypass_cache) {
  const auto copy = [&](auto access) {
    for (int64_t at = 0; at < count / ways; at += kProbeStep) {
      for (int64_t way = 0; way < ways; ++way) {
        const int64_t first = way * (count / ways) + at;
        for (int64_t k = first; k < first + kProbeStep; k += kPairLanes) {
          access.write(to + k, from == nullptr ? Pair{splat(1), splat(2)} : access.read(from + k));
        }
      }
    }
  };
  bypass_cache ? copy(FullAccess<true>{}) : copy(FullAccess<false>{});
  finish_bypassing();
}

// As many independent chains as the projection's tile has sums.
inline float probe_arithmetic(int64_t multiply_adds) {
  constexpr int kChains = kTileTokens * kTileRows;
  const Vec factor = splat(1 / static_cast<float>(multiply_adds));
  Vec chains[kChains];
  for (int k = 0; k < kChains; ++k) chains[k] = splat(static_cast<float>(k));
  for (int64_t done = 0; done < multiply_adds; done += kChains * kLanes) {
    PLAIT_UNROLL
    for (Vec& chain : chains) chain = fma(chain, factor, factor);
  }
  Vec total = {};
  PLAIT_UNROLL
  for (const Vec chain : chains) total += chain;
  return sum_lanes(total);
}

}  // namespace plait::cpu::PLAIT_ISA
