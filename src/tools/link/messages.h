// A put or a get over the engine's link. The engine has only sends and receives, so the passive
// rank takes part. Each staging buffer's worth is a message, and the blocks take turns in a fixed
// order, as messages are matched by their order alone.
#pragma once

#include <deque>
#include <functional>

#include "link/link.h"

namespace plait::link {

class Messages {
 public:
  // `data` is all the blocks' bytes on this rank, and `staging` all their buffers, followed by a
  // byte for each block and one more.
  Messages(const Probe& probe, const comm::Links& links, std::byte* data, std::byte* staging);

  // One byte, which says only that its sender has come this far.
  void signal(comm::Requests& requests) const { links_.engine->send(peer_, signal_, 1, requests); }
  void expect_signal(comm::Requests& requests, int64_t block) const {
    links_.engine->receive(peer_, signal_ + 1 + block, 1, requests);
  }
  void await(comm::Requests& requests) const {
    links_.await([](int /*peer*/) { return true; }, requests);
  }

  // The passive rank's whole part. It calls `be_ready` when the active one may start.
  void serve(const std::function<void()>& be_ready);

  // The active rank's part. `step` goes as far as it can, and returns the block that it has
  // finished, if any.
  void start();
  [[nodiscard]] bool is_done() const { return finished_ == messages_ + receipts(); }
  std::optional<int64_t> step(bool may_wait);

 private:
  struct Piece {
    std::byte* data;
    std::byte* staged;
    int64_t bytes;
  };

  [[nodiscard]] bool is_put() const { return probe_.transfer == PLAIT_PUT; }
  // A block's put is done when the other side says that it has all the bytes.
  [[nodiscard]] int64_t receipts() const { return is_put() && messages_ > 0 ? probe_.blocks : 0; }
  [[nodiscard]] Piece piece_of(int64_t message) const;
  void post(int64_t message);

  const Probe& probe_;
  const comm::Links& links_;
  int peer_;
  std::byte* data_;
  std::byte* staging_;
  std::byte* signal_;
  int64_t messages_;
  int64_t finished_ = 0;
  std::deque<comm::Requests> under_way_;
};

}  // namespace plait::link
