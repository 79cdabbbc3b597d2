// The plans that are worth trying.
#pragma once

#include <vector>

#include "search/candidate.h"
#include "search/problem.h"

namespace plait::tuning {

// Those that cannot work are listed too, dropped and with the reason.
std::vector<Candidate> candidates_for(const Problem& problem, int threads);

}  // namespace plait::tuning
