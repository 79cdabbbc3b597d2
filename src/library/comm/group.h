// A group of ranks, and the links between them.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <string>

#include "comm/channel.h"
#include "comm/engine.h"
#include "comm/host.h"
#include "cuda/peers.h"

namespace plait::comm {

class Group {
 public:
  // Over an engine. With `shares_memory`, those on this host are found and reached directly.
  Group(std::unique_ptr<Engine> engine, bool shares_memory, const Timeout& timeout);
  // On this host alone.
  Group(const std::string& name, int rank, int size, const Timeout& timeout);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int host_ranks() const { return static_cast<int>(links_.host->ranks().size()); }
  [[nodiscard]] int cores() const { return cores_; }
  [[nodiscard]] int hosts() const { return hosts_; }
  [[nodiscard]] bool is_first_of_host() const { return links_.host->ranks()[0] == rank_; }
  [[nodiscard]] const Links& links() const { return links_; }
  [[nodiscard]] bool is_broken() const { return !failure_.empty(); }
  void set_timeout(double seconds) { links_.timeout.limit() = seconds; }

  // Partial sums go one way, and finished values the other, each with a ring of its own.
  Channel& scatter() { return channels_[0]; }
  Channel& gather() { return channels_[1]; }
  // With two levels, each host's sums of its partial sums.
  Channel& host_sums() { return channels_[2]; }

  // Throws if the ranks' GPUs cannot work together with this rank on `device`.
  void require_reach(core::Device device) const;
  // They are connected at the first call, which must come inside `run` on every rank.
  cuda::Peers& peers(int device);

  // Runs one collective. `agree` may refuse it with PLAIT_INVALID_VALUE, on every rank alike. Any
  // other failure leaves the ranks out of step, and so breaks the group.
  template <class Agree, class Body>
  void run(const Agree& agree, const Body& body) {
    const CallLock lock(*this);
    std::string refusal;
    try {
      if (has_unread_round_) {
        has_unread_round_ = false;
        gather().receive();
        gather().release();
      }
      refusal = agree();
      if (refusal.empty()) body();
      for (Channel& channel : channels_) channel.finish_sending();
    } catch (const std::exception& error) {
      mark_broken(error.what());
      throw;
    }
    core::require(refusal.empty(), refusal);
  }

  template <class Body>
  void run(const Body& body) {
    run([] { return std::string(); }, body);
  }

  // Runs `body`, which publishes a round that this rank has no use for: the next `run` discards it.
  // Only one round can be left so, and while there is one, this does nothing.
  template <class Body>
  void run_without_reply(const Body& body) {
    if (has_unread_round_) return;
    run([&] {
      body();
      has_unread_round_ = true;
    });
  }

  // Calls are numbered from 1.
  [[nodiscard]] uint64_t calls() const { return calls_; }
  [[nodiscard]] uint64_t last_skipped() const { return last_skipped_; }
  uint64_t count_call() { return ++calls_; }
  uint64_t count_skipped_call() { return last_skipped_ = count_call(); }

  // For the pauses in long work, inside `run`. Throws if the caller has interrupted the call, or a
  // rank has gone that had not finished it. It looks only a few times a second.
  void poll();

  // Throws if a rank of this host has failed, as by giving up on a round that it had published.
  void require_no_failure() const;

  // Every rank's `value`, of up to 4 KiB. Only inside `run`.
  template <class Value>
  std::vector<Value> exchange(const Value& value) {
    std::vector<Value> all(size_);
    std::memcpy(gather().open(), &value, sizeof value);
    gather().publish_to_all(sizeof value);
    const std::span<const std::byte*> pieces = gather().receive();
    for (int peer = 0; peer < size_; ++peer) std::memcpy(&all[peer], pieces[peer], sizeof value);
    gather().release();
    return all;
  }

  // Throws if the group is broken, or a rank of this host has died or failed.
  void check();

 private:
  // Holds the group for one call.
  class CallLock {
   public:
    explicit CallLock(Group& group);
    ~CallLock();
    CallLock(const CallLock&) = delete;
    CallLock& operator=(const CallLock&) = delete;

   private:
    Group& group_;
  };

  struct Identity {
    std::array<char, 128> host;
    std::array<char, 64> name;  // for the rendezvous, should this rank be its host's first
  };

  std::vector<Identity> introduce(bool shares_memory);
  void connect(const std::string& name, const std::vector<int>& neighbours);
  void mark_broken(const char* reason);

  int rank_, size_;
  int hosts_ = 1;
  int cores_ = 1;
  Links links_;
  std::deque<Channel> channels_;
  std::unique_ptr<cuda::Peers> peers_;
  std::atomic<bool> is_busy_ = false;
  std::atomic<bool> has_unread_round_ = false;
  std::atomic<uint64_t> calls_ = 0, last_skipped_ = 0;
  std::chrono::steady_clock::time_point last_poll_;
  std::string failure_;
};

}  // namespace plait::comm

// The handle that the C interface gives out.
struct plait_group : plait::comm::Group {
  using Group::Group;
};
