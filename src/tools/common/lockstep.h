// Runs a tool's steps on all ranks of a group, so that all see the same times and the same
// failures. Without a group it is this process alone.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "comm/collectives.h"

namespace plait {

// Text that can travel between ranks.
class ShortText {
 public:
  explicit ShortText(std::string_view text = {}) {
    text.copy(letters_.data(), letters_.size() - 1);
  }
  [[nodiscard]] std::string text() const { return letters_.data(); }

 private:
  std::array<char, 512> letters_{};
};

class Lockstep {
 public:
  explicit Lockstep(comm::Group* group) : group_(group) {}

  [[nodiscard]] int rank() const { return group_ != nullptr ? group_->rank() : 0; }
  [[nodiscard]] int host_ranks() const { return group_ != nullptr ? group_->host_ranks() : 1; }
  [[nodiscard]] bool is_first_of_host() const {
    return group_ == nullptr || group_->is_first_of_host();
  }

  void agree(const char* name, const core::Shape& arguments) const {
    if (group_ != nullptr) comm::agree(*group_, name, arguments);
  }

  template <class Value>
  [[nodiscard]] Value from_first_rank(const Value& value) const {
    return from_all_ranks(value)[0];
  }

  // Runs `step` on every rank, and returns the greatest result. If it fails on any, it does on all.
  template <class Step>
  double max_over_ranks(const Step& step) const {
    Outcome own;
    try {
      own.result = step();
    } catch (const core::Error& error) {
      if (group_ == nullptr || group_->is_broken()) throw;
      own = {0, error.status(), ShortText(error.what())};
    } catch (const std::bad_alloc&) {
      own = {0, PLAIT_OUT_OF_MEMORY, ShortText("out of memory")};
    }
    const std::vector<Outcome> outcomes = from_all_ranks(own);
    for (const Outcome& outcome : outcomes) {
      if (outcome.status != PLAIT_OK) core::fail(outcome.status, outcome.failure.text());
    }
    return std::ranges::max(outcomes, {}, &Outcome::result).result;
  }

  template <class Step>
  void on_all_ranks(const Step& step) const {
    max_over_ranks([&] {
      step();
      return 0;
    });
  }

 private:
  struct Outcome {
    double result = 0;
    plait_status status = PLAIT_OK;
    ShortText failure{};
  };

  template <class Value>
  [[nodiscard]] std::vector<Value> from_all_ranks(const Value& value) const {
    std::vector<Value> all = {value};
    if (group_ != nullptr) group_->run([&] { all = group_->exchange(value); });
    return all;
  }

  comm::Group* group_;
};

}  // namespace plait
