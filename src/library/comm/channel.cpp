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
    if (engine && !engine->is_idle()) {
      test_requests();  // the awaited rank may itself be waiting for another of our messages
      if (!waiter.pause()) continue;
    } else {
      if (!host->is_core_shared() && waiter.spin()) continue;
      host->sleep_on(first_missing, is_ready);
      if (!waiter.is_check_due()) continue;
    }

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

void Links::test_requests() const {
  for (Requests* const requests : under_way) {
    if (!requests->empty()) engine->test(*requests);
  }
}

Channel::Channel(Links& links, int index) : links_(links), index_(index), pieces_(links.size) {
  for (Round& round : rounds_)
    links.under_way.insert(links.under_way.end(), {&round.sends, &round.receives});
}

void Channel::advance(Counter counter, Count count) const {
  links_.host->buffer(links_.rank)->counters[index_].*counter = count;
  links_.host->wake_sleepers();
}

void Channel::await(Counter counter, Count goal, Requests& requests) const {
  const auto is_ready = [&](int peer) {
    return has_reached(links_.host->buffer(peer)->counters[index_].*counter, goal);
  };
  links_.await(std::cref(is_ready), requests);
}

bool Channel::carries(Route route, int from, int to) const {
  if (route == Route::kToRelays) return links_.levels.relay(to, from) == to;
  if (route == Route::kFromRelays) return links_.levels.relay(from, to) == from;
  return route == Route::kDirect;
}

std::byte* Channel::open() {
  await(&Counters::released, published_ - kSlots + 1, rounds_[published_ % kSlots].sends);
  return outbox(links_.rank, published_);
}

void Channel::publish(const std::function<core::Range(int)>& piece_of, Route route) {
  const Count number = published_++;
  const int rank = links_.rank;
  Round& round = rounds_[number % kSlots];
  round.piece = piece_of(rank);
  round.route = route;
  advance(&Counters::published, published_);
  // Each rank starts with another peer, so that no link is asked for by all at once.
  for (int step = 1; step < links_.size; ++step) {
    const int peer = (rank + step) % links_.size;
    if (links_.host->buffer(peer) != nullptr) continue;
    if (carries(route, peer, rank)) {
      links_.engine->receive(peer, inbox(rank, peer, number), length(round.piece), round.receives);
    }
    if (carries(route, rank, peer)) {
      const core::Range theirs = piece_of(peer);
      links_.engine->send(peer, outbox(rank, number) + theirs.begin, length(theirs), round.sends);
    }
  }
  for (Round& earlier : rounds_) {
    if (!earlier.sends.empty()) links_.engine->test(earlier.sends);
  }
}

std::span<const std::byte*> Channel::receive() {
  Round& round = rounds_[released_ % kSlots];
  const bool is_relayed = round.route == Route::kToRelays;
  await(&Counters::published, released_ + 1, round.receives);
  if (is_relayed) {
    advance(&Counters::relayed, released_ + 1);
    await(&Counters::relayed, released_ + 1, round.receives);
  }
  for (int peer = 0; peer < links_.size; ++peer) {
    pieces_[peer] = links_.host->buffer(peer) != nullptr
                        ? outbox(peer, released_) + round.piece.begin
                        : inbox(is_relayed ? links_.levels.relay(links_.rank, peer) : links_.rank,
                                peer, released_);
  }
  return pieces_;
}

void Channel::release() { advance(&Counters::released, ++released_); }

void Channel::finish_sending() {
  for (Round& round : rounds_) {
    if (!round.sends.empty()) links_.await([](int /*peer*/) { return true; }, round.sends);
  }
}

}  // namespace plait::comm
