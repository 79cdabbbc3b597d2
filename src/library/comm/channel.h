// Rounds of exchange, on which every collective is built.
//
// In a round, each rank fills one slot of its ring, and then takes its own piece of everyone's. A
// rank of the same host reads that piece where it lies. To any other the engine carries it. A few
// rounds can be under way at once, and they end in the order in which they began.
//
// Only counters say that data is ready or a slot is free, each written with release and read with
// acquire, so no value of the data is special.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "comm/engine.h"
#include "comm/host.h"
#include "core/memory.h"
#include "core/range.h"

namespace plait::comm {

struct Links {
  // Until is_ready(peer) for every rank of this host, and until the requests have finished.
  void await(const std::function<bool(int)>& is_ready, Requests& requests) const;

  int rank, size;
  Timeout timeout;
  std::unique_ptr<Host> host;
  std::unique_ptr<Engine> engine;  // null on a single host without one
};

class Channel {
 public:
  Channel(const Links& links, int index);

  // The most bytes that one rank may take from another in a round.
  [[nodiscard]] int64_t most_piece_bytes() const {
    return kSlotBytes / links_.size / core::kCacheLine * core::kCacheLine;
  }

  // Waits until the next round's slot is free, and returns it. At most kSlots may be unreleased.
  std::byte* open();
  // piece_of(rank) says which bytes of every slot that rank takes.
  void publish(const std::function<core::Range(int)>& piece_of);
  void publish_to_all(int64_t bytes) {
    publish([=](int /*rank*/) { return core::Range{0, bytes}; });
  }

  [[nodiscard]] const std::byte* last_published() const {
    return outbox(links_.rank, published_ - 1);
  }

  // Waits for the oldest round, and returns this rank's piece from each rank, valid until
  // `release`.
  std::span<const std::byte*> receive();
  void release();

  // Throws if the engine reports that a message under way has failed.
  void test_requests();
  // Some engines send only while they are being called.
  void finish_sending();
  // Keeps the inboxes until the process ends, for an engine that may still write them.
  void abandon() { std::ignore = inboxes_.release(); }

 private:
  struct Round {
    core::Range piece{};
    Requests sends, receives;
  };

  [[nodiscard]] std::byte* outbox(int rank, Count round) const {
    return links_.host->buffer(rank)->outboxes[index_][round % kSlots].data();
  }
  [[nodiscard]] std::byte* inbox(int rank, Count round) const {
    const int64_t stride = core::round_up(length(rounds_[round % kSlots].piece), core::kCacheLine);
    return inboxes_.get() + round % kSlots * kSlotBytes + rank * stride;
  }

  const Links& links_;
  int index_;
  Count published_ = 0;
  Count released_ = 0;
  std::array<Round, kSlots> rounds_;
  core::Buffer inboxes_;
  std::vector<const std::byte*> pieces_;
};

}  // namespace plait::comm
