// Groups whose ranks are threads.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "plait/plait.hpp"

// An engine that copies as late as it may, straight from the sender's memory to the receiver's. A
// buffer that was reused too soon therefore shows.
class Network {
 public:
  explicit Network(int size) : ends_(size) {}

  // One bit of every message of this size arrives wrong.
  std::atomic<size_t> damaged_bytes = 0;

  plait_engine engine(int rank) {
    ends_[rank] = {this, rank};
    return {sizeof(plait_engine),
            rank,
            static_cast<int>(ends_.size()),
            &ends_[rank],
            send,
            receive,
            test,
            nullptr};
  }

 private:
  struct End {
    Network* network;
    int rank;
  };
  struct Message {
    void* data;
    size_t bytes;
    bool is_done;
  };
  struct Wire {
    std::deque<Message*> sends, receives;
  };

  static const char* send(void* state, int32_t peer, const void* data, size_t bytes,
                          void** request) {
    const auto& [network, rank] = *static_cast<End*>(state);
    const std::scoped_lock lock(network->mutex_);
    *request = network->wires_[{rank, peer}].sends.emplace_back(
        new Message{const_cast<void*>(data), bytes, false});
    return nullptr;
  }

  static const char* receive(void* state, int32_t peer, void* data, size_t bytes, void** request) {
    const auto& [network, rank] = *static_cast<End*>(state);
    const std::scoped_lock lock(network->mutex_);
    *request = network->wires_[{peer, rank}].receives.emplace_back(new Message{data, bytes, false});
    return nullptr;
  }

  static const char* test(void* state, void* request, int32_t* is_done) {
    Network& network = *static_cast<End*>(state)->network;
    const std::scoped_lock lock(network.mutex_);
    auto* const message = static_cast<Message*>(request);
    for (auto& [ends, wire] : network.wires_) {
      auto& [sends, receives] = wire;
      if (sends.empty() || receives.empty() || (sends[0] != message && receives[0] != message))
        continue;
      if (sends[0]->bytes != receives[0]->bytes) return "the sizes differ";
      std::memcpy(receives[0]->data, sends[0]->data, sends[0]->bytes);
      if (sends[0]->bytes == network.damaged_bytes) *static_cast<char*>(receives[0]->data) ^= 4;
      sends[0]->is_done = receives[0]->is_done = true;
      sends.pop_front();
      receives.pop_front();
    }
    *is_done = message->is_done ? 1 : 0;
    if (message->is_done) delete message;
    return nullptr;
  }

  std::mutex mutex_;
  std::vector<End> ends_;
  std::map<std::pair<int, int>, Wire> wires_;
};

// Returns whether is_right(group) on every rank. Without a network they only share memory; with
// one, the first `remote` ranks are reached by it alone.
template <class Test>
bool on_every_rank(int size, const Test& is_right, Network* network = nullptr, int remote = 0,
                   double timeout = 120) {
  std::atomic<bool> are_right = true;
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      plait::GroupOptions options;
      options.timeout = timeout;
      options.link = rank < remote ? PLAIT_LINK_ENGINE : PLAIT_LINK_AUTO;
      const std::string name = "test-" + std::to_string(getpid());
      const plait::Group group = network == nullptr
                                     ? plait::Group::from_name(name.c_str(), rank, size, options)
                                     : plait::Group::from_engine(network->engine(rank), options);
      const bool is_placed = group.info().hosts == remote + (remote < size ? 1 : 0);
      if (!is_right(group) || !is_placed) are_right = false;
    });
  }
  ranks.clear();
  return are_right;
}

// Whether `call` throws a message that has these words.
template <class Call>
bool fails_with(const char* words, const Call& call) {
  try {
    call();
  } catch (const std::exception& error) {
    if (std::strstr(error.what(), words) != nullptr) return true;
    std::printf("another failure: %s\n", error.what());
  }
  return false;
}
