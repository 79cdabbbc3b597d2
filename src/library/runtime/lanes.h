// Runs a few computations by turns, so that one computes while the others' exchanges are on the
// link.
//
// Each is a lane, and has a thread only so that it can pause in the middle of a layer. The turns go
// round in a fixed order, and the exchanges run in the order in which they were asked for, on the
// thread that called `run`. So every rank makes the same exchanges in the same order.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <vector>

namespace plait::runtime {

class Lanes {
 public:
  using Work = std::function<void()>;

  explicit Lanes(int64_t count) : lanes_(count) {}

  // Calls body(lane) for each. An error in a lane, or in an exchange, ends them all.
  void run(const std::function<void(size_t lane)>& body);

  // For a lane to call. It gives up its turn, and goes on in a later one, after any `exchange`.
  void pause(size_t lane, const Work* exchange = nullptr);

 private:
  struct Lane {
    const Work* exchange = nullptr;  // that it waits for
    bool has_ended = false;
    std::stop_token stop;
  };

  void drive(size_t lane, const std::function<void(size_t lane)>& body);
  void pass_turn();
  void wait_for_turn(size_t lane, std::unique_lock<std::mutex>& lock);

  std::mutex lock_;
  std::condition_variable_any changed_;
  std::vector<Lane> lanes_;
  size_t turn_ = 0, ended_ = 0;
  std::deque<Lane*> waiting_for_link_;
  std::exception_ptr error_;
};

}  // namespace plait::runtime
