// One search, from a problem to an entry in the tuning file.
#pragma once

#include <optional>
#include <vector>

#include "search/candidate.h"
#include "search/problem.h"

namespace plait::tuning {

struct Findings {
  std::vector<Candidate> candidates;  // the fastest first; the untuned one has an empty plan
  core::Plan untuned;                 // what the heuristics made of that
};

// `plans`, if given, take the place of the problem's own candidates. `group` may be null.
Findings search(const Problem& problem, const std::optional<std::vector<core::Plan>>& plans,
                const plait_tune_options& options, plait_group* group,
                const plait_executor* executor, int threads);

}  // namespace plait::tuning
