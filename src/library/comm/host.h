// The memory that the ranks of one host share: each one's rings, counters and signs of life.
#pragma once

#include <sched.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/waiter.h"

namespace plait::comm {

inline constexpr int kChannels = 3;
inline constexpr int kSlots = 4;
// Pages that a job never touches cost nothing.
inline constexpr int64_t kSlotBytes = 4 << 20;

// Counts rounds. Ranks are never more than a few apart, so it is short enough to wrap in a test.
using Count = uint16_t;

inline bool has_reached(Count count, Count goal) { return static_cast<int16_t>(count - goal) >= 0; }

// One rank's part of that memory. Only that rank writes it, apart from `sleepers`.
struct RankBuffer {
  enum class State : uint32_t { kAbsent, kPresent, kFailed, kClosed };
  // On one cache line, so that a round moves only that between the cores.
  struct alignas(128) Counters {
    std::atomic<Count> published, relayed, released;
  };
  using Slot = std::array<std::byte, kSlotBytes>;

  std::array<Counters, kChannels> counters;
  alignas(128) std::atomic<uint32_t> wake_ups;  // a futex
  std::atomic<int> sleepers;                    // on that
  std::atomic<int> core;                        // on which it was last seen
  alignas(128) std::atomic<bool> is_in_call;    // or has failed in one
  alignas(128) std::atomic<State> state;
  cpu_set_t allowed_cores;
  std::array<char, 512> failure;
  alignas(4096) std::array<std::array<Slot, kSlots>, kChannels> outboxes, inboxes;
};

class Host {
 public:
  // `ranks` are those of this host, in order, with `rank` among them.
  Host(const std::string& name, const std::vector<int>& ranks, int rank, int size,
       const Timeout& timeout);
  ~Host();
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  // Null for a rank of another host.
  [[nodiscard]] RankBuffer* buffer(int rank) const { return buffers_[rank]; }
  [[nodiscard]] bool is_forked() const;

  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }

  // Sleeps until `rank` calls `wake_sleepers`, or for a few milliseconds, unless is_ready(rank).
  void sleep_on(int rank, const std::function<bool(int)>& is_ready) const;
  // After a store, in sequential consistency, for which others may be waiting.
  void wake_sleepers() const;
  // Whether another rank was last seen on this one's core, which spinning would keep from it.
  [[nodiscard]] bool is_core_shared() const;
  void note_core() const;
  [[nodiscard]] int share_of_cores() const;

  // Why a rank of this host will do no more, if so.
  [[nodiscard]] std::optional<std::string> failure_of(int rank) const;
  void announce_failure(const char* message) const;

  // Keeps the memory until the process ends, for an engine that may still use it.
  void abandon() const;

 private:
  class Mapping;

  std::shared_ptr<Mapping> mapping_;
  std::vector<RankBuffer*> buffers_;
  std::vector<int> ranks_;
  int rank_;
};

}  // namespace plait::comm
