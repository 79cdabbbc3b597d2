// Finds the fastest of some candidates, in as few samples as it can. It knows nothing of what they
// run, and given the same samples it makes the same choices, which keeps ranks in step.
#pragma once

#include <functional>
#include <vector>

#include "search/candidate.h"

namespace plait::tuning {

// The winner has this many, and so has the untuned plan.
inline constexpr size_t kSamples = 25;

struct Track {
  // Checks the candidate, and either drops it or gives it a first sample.
  std::function<void(Candidate&)> qualify;
  std::function<double(const core::Plan&)> sample;
  std::function<void(double done)> progress;
};

// The first candidate is the untuned one. Afterwards the fastest is, and the dropped ones are last.
void race(std::vector<Candidate>& candidates, bool is_exhaustive, const Track& track);

}  // namespace plait::tuning
