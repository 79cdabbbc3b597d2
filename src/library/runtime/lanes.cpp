#include "runtime/lanes.h"

#include <thread>

#include "core/error.h"
#include "core/float_mode.h"

namespace plait::runtime {

void Lanes::run(const std::function<void(size_t lane)>& body) {
  // If this function throws, these stop their lanes at the next pause, and wait for them.
  std::vector<std::jthread> threads;
  threads.reserve(lanes_.size());
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    threads.emplace_back([&, lane](const std::stop_token& stop) {
      lanes_[lane].stop = stop;
      drive(lane, body);
    });
  }
  for (std::unique_lock lock(lock_);; waiting_for_link_.pop_front()) {
    changed_.wait(lock,
                  [&] { return error_ || !waiting_for_link_.empty() || ended_ == lanes_.size(); });
    if (error_) std::rethrow_exception(error_);
    if (waiting_for_link_.empty()) return;
    Lane& lane = *waiting_for_link_.front();
    lock.unlock();
    (*lane.exchange)();
    lock.lock();
    lane.exchange = nullptr;
    changed_.notify_all();
  }
}

void Lanes::drive(size_t lane, const std::function<void(size_t lane)>& body) try {
  const core::DefaultFloatMode mode;
  std::unique_lock lock(lock_);
  wait_for_turn(lane, lock);
  lock.unlock();
  body(lane);
  lock.lock();
  lanes_[lane].has_ended = true;
  ++ended_;
  pass_turn();
} catch (...) {
  const std::scoped_lock lock(lock_);
  error_ = std::current_exception();
  changed_.notify_all();
}

void Lanes::pause(size_t lane, const Work* exchange) {
  std::unique_lock lock(lock_);
  lanes_[lane].exchange = exchange;
  if (exchange != nullptr) waiting_for_link_.push_back(&lanes_[lane]);
  pass_turn();
  wait_for_turn(lane, lock);
}

void Lanes::pass_turn() {
  do {
    turn_ = (turn_ + 1) % lanes_.size();
  } while (lanes_[turn_].has_ended && ended_ < lanes_.size());
  changed_.notify_all();
}

void Lanes::wait_for_turn(size_t lane, std::unique_lock<std::mutex>& lock) {
  const auto may_go = [&] { return turn_ == lane && lanes_[lane].exchange == nullptr; };
  if (!changed_.wait(lock, lanes_[lane].stop, may_go))
    core::fail(PLAIT_RUNTIME_ERROR, "the step was abandoned");
}

}  // namespace plait::runtime
