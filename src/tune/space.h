// The plans that are worth trying.
#pragma once

#include <vector>

#include "tune/candidate.h"
#include "tune/problem.h"

namespace plait::tuner {

// Those that cannot work are listed too, dropped and with the reason.
std::vector<Candidate> candidates_for(const Problem& problem, int threads);

}  // namespace plait::tuner
