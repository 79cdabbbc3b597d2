#include "link/messages.h"

namespace plait::link {

Messages::Messages(const Probe& probe, const comm::Links& links, std::byte* data,
                   std::byte* staging)
    : probe_(probe),
      links_(links),
      peer_(links.rank == probe.active ? probe.passive : probe.active),
      data_(data),
      staging_(staging),
      signal_(staging + probe.blocks * probe.staging_bytes),
      messages_(core::divide_up(probe.engine_bytes, probe.staging_bytes) * probe.blocks) {}

Messages::Piece Messages::piece_of(int64_t message) const {
  const int64_t block = message % probe_.blocks;
  const core::Range bytes = core::up_to(message / probe_.blocks * probe_.staging_bytes,
                                        probe_.staging_bytes, probe_.engine_bytes);
  return {data_ + block * stride_of(probe_) + probe_.shared_bytes + bytes.begin,
          staging_ + block * probe_.staging_bytes, length(bytes)};
}

void Messages::serve(const std::function<void()>& be_ready) {
  std::vector<comm::Requests> pieces(messages_);
  comm::Requests others;
  if (!is_put() && messages_ > 0) expect_signal(others, 0);
  for (int64_t message = 0; message < messages_ && is_put(); ++message) {
    links_.engine->receive(peer_, piece_of(message).data, piece_of(message).bytes, pieces[message]);
  }
  be_ready();
  await(others);
  for (int64_t message = 0; message < messages_ && !is_put(); ++message) {
    links_.engine->send(peer_, piece_of(message).data, piece_of(message).bytes, pieces[message]);
  }
  for (int64_t message = 0; message < messages_; ++message) {
    await(pieces[message]);
    if (message >= messages_ - receipts()) signal(others);
  }
  await(others);
}

void Messages::start() {
  finished_ = 0;
  if (messages_ == 0) return;
  post(0);
  if (!is_put()) signal(under_way_.front());  // asks for the bytes
}

void Messages::post(int64_t message) {
  comm::Requests& requests = under_way_.emplace_back();
  if (message >= messages_) return expect_signal(requests, message - messages_);
  const Piece piece = piece_of(message);
  if (!is_put()) return links_.engine->receive(peer_, piece.staged, piece.bytes, requests);
  std::memcpy(piece.staged, piece.data, piece.bytes);
  links_.engine->send(peer_, piece.staged, piece.bytes, requests);
}

// With no more under way than there are blocks, each message finds its block's buffer free.
std::optional<int64_t> Messages::step(bool may_wait) {
  const int64_t total = messages_ + receipts();
  while (std::ssize(under_way_) < core::min(probe_.blocks, total - finished_))
    post(finished_ + std::ssize(under_way_));
  may_wait ? await(under_way_.front()) : links_.engine->test(under_way_.front());
  if (!under_way_.front().empty()) return std::nullopt;
  under_way_.pop_front();
  const int64_t message = finished_++;
  if (!is_put())
    std::memcpy(piece_of(message).data, piece_of(message).staged, piece_of(message).bytes);
  return message >= total - probe_.blocks ? std::optional(message % probe_.blocks) : std::nullopt;
}

}  // namespace plait::link
