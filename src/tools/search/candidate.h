// One plan in a search, and what is known of it.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/plan.h"

namespace plait::tuning {

struct Candidate {
  // Other work only ever adds time, so the low samples are the true ones. The very lowest may be
  // luck.
  [[nodiscard]] double seconds() const {
    return samples.empty() ? 0 : samples[(samples.size() - 1) / 4];
  }
  void add(double sample) { samples.insert(std::ranges::upper_bound(samples, sample), sample); }

  core::Plan plan;
  std::string dropped{};          // why, if it is out of the running
  std::vector<double> samples{};  // in order
};

}  // namespace plait::tuning
