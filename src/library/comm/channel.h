// Rounds of exchange, on which every collective is built.
//
// In a round, each rank fills one slot of its ring, and then takes its own piece of everyone's. A
// rank of the same host reads that piece where it lies. To any other the engine carries it. A few
// rounds can be under way at once, and they end in the order in which they began.
//
// Only counters say that data is ready or a slot is free, so no value of the data is special.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/engine.h"
#include "comm/host.h"
#include "comm/levels.h"
#include "core/memory.h"
#include "core/range.h"

namespace plait::comm {

struct Links {
  // Until is_ready(peer) for every rank of this host, and until the requests have finished. A
  // rank that becomes ready must call `wake_sleepers`.
  void await(const std::function<bool(int)>& is_ready, Requests& requests) const;
  // Some engines move data only when asked. Throws if a message under way has failed.
  void test_requests() const;

  int rank, size;
  Timeout timeout;
  std::unique_ptr<Host> host;
  std::unique_ptr<Engine> engine;  // null on a single host without one
  Levels levels{};
  std::vector<Requests*> under_way{};  // all the channels'
};

// Which ranks of different hosts a round goes between. All but the first need two levels.
enum class Route : uint8_t {
  kDirect,      // each to each
  kNone,        // it stays within the hosts
  kToRelays,    // each to its relay on every host, where the others read it
  kFromRelays,  // to each from its relay on every host
};

class Channel {
 public:
  Channel(Links& links, int index);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  // The most bytes that one rank may take from another in a round.
  [[nodiscard]] int64_t most_piece_bytes() const {
    return kSlotBytes / links_.size / core::kCacheLine * core::kCacheLine;
  }

  // Waits until the next round's slot is free, and returns it. At most kSlots may be unreleased.
  std::byte* open();
  // piece_of(rank) says which bytes of every slot that rank takes.
  void publish(const std::function<core::Range(int)>& piece_of, Route route = Route::kDirect);
  void publish_to_all(int64_t bytes) {
    publish([=](int /*rank*/) { return core::Range{0, bytes}; },
            links_.levels.are_two() ? Route::kToRelays : Route::kDirect);
  }

  [[nodiscard]] const std::byte* last_published() const {
    return outbox(links_.rank, published_ - 1);
  }

  // Waits for the oldest round, and returns this rank's piece from each rank that the route brings
  // one from, valid until `release`.
  std::span<const std::byte*> receive();
  void release();

  // Some engines send only while they are being called.
  void finish_sending();

 private:
  struct Round {
    core::Range piece{};
    Route route{};
    Requests sends, receives;
  };
  using Counters = RankBuffer::Counters;
  using Counter = std::atomic<Count> Counters::*;

  void advance(Counter counter, Count count) const;
  void await(Counter counter, Count goal, Requests& requests) const;
  [[nodiscard]] bool carries(Route route, int from, int to) const;
  [[nodiscard]] std::byte* outbox(int rank, Count round) const {
    return links_.host->buffer(rank)->outboxes[index_][round % kSlots].data();
  }
  [[nodiscard]] std::byte* inbox(int receiver, int sender, Count round) const {
    const int64_t stride = core::round_up(length(rounds_[round % kSlots].piece), core::kCacheLine);
    return links_.host->buffer(receiver)->inboxes[index_][round % kSlots].data() + sender * stride;
  }

  const Links& links_;
  int index_;
  Count published_ = 0;
  Count released_ = 0;
  std::array<Round, kSlots> rounds_;
  std::vector<const std::byte*> pieces_;
};

}  // namespace plait::comm
