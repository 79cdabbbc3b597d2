// A group of ranks, and the links between them.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "comm/channel.h"
#include "comm/engine.h"
#include "comm/host.h"

namespace plait::comm {

class Group {
 public:
  // Over an engine. With `shares_memory`, those on this host are found and reached directly.
  Group(std::unique_ptr<Engine> engine, bool shares_memory, const Patience& patience);
  // On this host alone.
  Group(const std::string& name, int rank, int size, const Patience& patience);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int host_ranks() const;
  [[nodiscard]] int hosts() const { return hosts_; }

  // Partial sums go one way, and finished values the other, each with a ring of its own.
  Channel& scatter() { return channels_[0]; }
  Channel& gather() { return channels_[1]; }

  // Runs one collective. `agree` may refuse it with PLAIT_INVALID_VALUE, on every rank alike. Any
  // other failure leaves the ranks out of step, and so breaks the group.
  template <class Agree, class Body>
  void run(const Agree& agree, const Body& body) {
    const Turn turn(*this);
    std::string refusal;
    try {
      refusal = agree();
      if (refusal.empty()) body();
      for (Channel& channel : channels_) channel.finish_sending();
    } catch (const std::exception& error) {
      mark_broken(error.what());
      throw;
    }
    core::require(refusal.empty(), refusal);
  }

  // Throws if the group is broken, or a rank of this host has died or failed.
  void check();

 private:
  // Holds the group for one call.
  class Turn {
   public:
    explicit Turn(Group& group);
    ~Turn() { group_.is_busy_.store(false, std::memory_order_release); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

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
  void keep_what_the_engine_holds();

  int rank_, size_;
  int hosts_ = 1;
  Links links_;
  std::vector<Channel> channels_;
  std::atomic<bool> is_busy_ = false;
  std::string failure_;
};

}  // namespace plait::comm
