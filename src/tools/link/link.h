// The link profile: times puts and gets between two ranks of a group.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "common/lockstep.h"

namespace plait::link {

using Probe = plait_link_probe;

struct Timing {
  std::array<int64_t, PLAIT_MAX_LINK_BLOCKS> cycles{};
  double clock_rate = 0;
  bool has_wrong_bytes = false;
};

// Every rank calls this with the same checked probe, and gets the active rank's timing.
Timing measure(const Probe& probe, comm::Group& group);

// Its two kinds. Each returns what this rank has seen.
Timing measure_on_cpu(const Probe& probe, comm::Group& group);
Timing measure_on_gpu(const Probe& probe, comm::Group& group);

// Blocks start on cache lines of their own.
inline int64_t stride_of(const Probe& probe) {
  return core::round_up(probe.shared_bytes + probe.engine_bytes, 128);
}

// Bytes that differ from place to place and from repeat to repeat, so that any that are misplaced,
// stale or missing show. The gaps between blocks, where nothing moves, stay zero.
inline std::vector<std::byte> pattern_of(const Probe& probe, int64_t repeat) {
  const int64_t bytes = probe.shared_bytes + probe.engine_bytes;
  std::vector<std::byte> pattern(probe.blocks * stride_of(probe));
  for (int64_t start = 0; start < std::ssize(pattern); start += stride_of(probe)) {
    for (int64_t at = 0; at < bytes; at += 8) {
      const uint64_t word = (static_cast<uint64_t>(start + at) * 0x9e3779b97f4a7c15 +
                             static_cast<uint64_t>(repeat) * 0x0202020202020202) |
                            0x0101010101010101;
      std::memcpy(&pattern[start + at], &word, core::min(8, bytes - at));
    }
  }
  return pattern;
}

}  // namespace plait::link
