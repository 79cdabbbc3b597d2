// Two levels of exchange: within each host, and between hosts by one rank of each for each piece.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "core/range.h"

namespace plait::comm {

// There are two levels if each host's ranks are a subtree of the sum, so that no bit changes.
class Levels {
 public:
  Levels() = default;
  // `hosts` has each host's ranks, in order, and the hosts by their first ranks.
  explicit Levels(const std::vector<std::vector<int>>& hosts) {
    const auto is_subtree = [](const std::vector<int>& ranks) {
      const int count = static_cast<int>(ranks.size());
      return std::has_single_bit(ranks.size()) && ranks[0] % count == 0 &&
             ranks.back() == ranks[0] + count - 1;
    };
    const auto is_alone = [](const std::vector<int>& ranks) { return ranks.size() == 1; };
    if (hosts.size() == 1 || !std::ranges::all_of(hosts, is_subtree) ||
        std::ranges::all_of(hosts, is_alone)) {
      return;
    }
    for (const std::vector<int>& ranks : hosts) {
      host_of_.insert(host_of_.end(), ranks.size(), {ranks[0], ranks.back() + 1});
      places_.push_back(ranks[0] / static_cast<int>(ranks.size()));
    }
  }

  [[nodiscard]] bool are_two() const { return !places_.empty(); }
  [[nodiscard]] core::Range host_of(int rank) const { return host_of_[rank]; }
  // Each host's place in the tree, as SumJob takes it.
  [[nodiscard]] const std::vector<int>& places() const { return places_; }

  // The rank on `neighbour`'s host that deals with `rank` for all of that host.
  [[nodiscard]] int relay(int neighbour, int rank) const {
    return static_cast<int>(host_of_[neighbour].begin + rank % length(host_of_[neighbour]));
  }

 private:
  std::vector<core::Range> host_of_;
  std::vector<int> places_;
};

}  // namespace plait::comm
