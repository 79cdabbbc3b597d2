#include "comm/channel.h"

#include <algorithm>

namespace plait::comm {

void Links::await(const std::function<bool(int)>& is_ready, Requests& requests) const {
  const auto is_missing = [&](int peer) { return host && host->buffer(peer) && !is_ready(peer); };
  int first_missing = 0;
  for (Waiter waiter(timeout);;) {
    while (first_missing < size && !is_missing(first_missing)) ++first_missing;
    if (!requests.empty()) engine->test(requests);
    if (first_missing == size && requests.empty()) return;
    if (!waiter.pause()) continue;

    std::vector<int> missing;
    for (int peer = first_missing; peer < size; ++peer) {
      if (!is_missing(peer)) continue;
      // It may have done its part and then left, between those two looks.
      const std::optional<std::string> failure = host->failure_of(peer);
      if (failure && is_missing(peer)) core::fail(PLAIT_RUNTIME_ERROR, *failure);
      missing.push_back(peer);
    }
    for (const Request& request : requests) missing.push_back(request.peer);
    std::ranges::sort(missing);
    missing.erase(std::unique(missing.begin(), missing.end()), missing.end());
    if (!missing.empty()) waiter.check(missing);
  }
}

Channel::Channel(const Links& links, int index)
    : links_(links), index_(index), pieces_(links.size) {
  if (links.engine) inboxes_ = core::allocate(kSlots * kSlotBytes);
}

std::byte* Channel::open() {
  const Count goal = published_ - kSlots + 1;
  links_.await(
      [&](int peer) {
        const RankBuffer::Counter& released = links_.host->buffer(peer)->released[index_];
        return has_reached(released.value.load(std::memory_order_acquire), goal);
      },
      rounds_[published_ % kSlots].sends);
  return outbox(links_.rank, published_);
}

void Channel::publish(const std::function<core::Range(int)>& piece_of) {
  const Count number = published_++;
  Round& round = rounds_[number % kSlots];
  round.piece = piece_of(links_.rank);
  links_.host->buffer(links_.rank)
      ->published[index_]
      .value.store(published_, std::memory_order_release);
  // Each rank starts with another peer, so that no link is asked for by all at once.
  for (int step = 1; step < links_.size; ++step) {
    const int peer = (links_.rank + step) % links_.size;
    if (links_.host->buffer(peer) != nullptr) continue;
    const core::Range theirs = piece_of(peer);
    links_.engine->receive(peer, inbox(peer, number), length(round.piece), round.receives);
    links_.engine->send(peer, outbox(links_.rank, number) + theirs.begin, length(theirs),
                        round.sends);
  }
  for (Round& earlier : rounds_) {
    if (!earlier.sends.empty()) links_.engine->test(earlier.sends);
  }
}

std::span<const std::byte*> Channel::receive() {
  Round& round = rounds_[released_ % kSlots];
  links_.await(
      [&](int peer) {
        const RankBuffer::Counter& published = links_.host->buffer(peer)->published[index_];
        return has_reached(published.value.load(std::memory_order_acquire), released_ + 1);
      },
      round.receives);
  for (int peer = 0; peer < links_.size; ++peer) {
    pieces_[peer] = links_.host->buffer(peer) != nullptr
                        ? outbox(peer, released_) + round.piece.begin
                        : inbox(peer, released_);
  }
  return pieces_;
}

void Channel::release() {
  links_.host->buffer(links_.rank)
      ->released[index_]
      .value.store(++released_, std::memory_order_release);
}

void Channel::test_requests() {
  for (Round& round : rounds_) {
    for (Requests* const requests : {&round.sends, &round.receives}) {
      if (!requests->empty()) links_.engine->test(*requests);
    }
  }
}

void Channel::finish_sending() {
  for (Round& round : rounds_) {
    if (!round.sends.empty()) links_.await([](int /*peer*/) { return true; }, round.sends);
  }
}

}  // namespace plait::comm
