// The transport between hosts, such as MPI or Gloo. In Plait, "engine" means only this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/error.h"

namespace plait::comm {

struct Request {
  int peer;
  void* handle;
};
using Requests = std::vector<Request>;

class Engine {
 public:
  explicit Engine(const plait_engine& calls) : calls_(calls) {}
  ~Engine() {
    if (calls_.release != nullptr && is_idle() && !is_forgotten_) calls_.release(calls_.state);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] int rank() const { return calls_.rank; }
  [[nodiscard]] int size() const { return calls_.size; }
  // It holds none of our memory.
  [[nodiscard]] bool is_idle() const { return unfinished_ == 0; }
  // In a forked child, the engine is still the parent's.
  void forget() { is_forgotten_ = true; }

  void send(int peer, const std::byte* data, int64_t bytes, Requests& requests) {
    if (bytes > 0) check(peer, calls_.send(calls_.state, peer, data, bytes, start(peer, requests)));
  }
  void receive(int peer, std::byte* data, int64_t bytes, Requests& requests) {
    if (bytes > 0)
      check(peer, calls_.receive(calls_.state, peer, data, bytes, start(peer, requests)));
  }

  // Drops those that have finished. Some engines move data only when they are asked like this.
  void test(Requests& requests) {
    unfinished_ -= std::erase_if(requests, [&](const Request& request) {
      int32_t is_done = 0;
      check(request.peer, calls_.test(calls_.state, request.handle, &is_done));
      return is_done != 0;
    });
  }

 private:
  void** start(int peer, Requests& requests) {
    requests.push_back({peer, nullptr});
    ++unfinished_;
    return &requests.back().handle;
  }

  static void check(int peer, const char* failure) {
    if (failure == nullptr) return;
    core::fail(PLAIT_RUNTIME_ERROR, "the link to rank ", peer, " failed: ", failure);
  }

  plait_engine calls_;
  size_t unfinished_ = 0;
  bool is_forgotten_ = false;
};

}  // namespace plait::comm
