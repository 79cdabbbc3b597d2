#include "search/race.h"

#include <tuple>

namespace plait::tuning {
namespace {

// The plan breaks ties, so that ranks agree.
auto place_of(const Candidate& candidate) {
  return std::tuple(!candidate.dropped.empty(), candidate.seconds(), candidate.plan);
}

// The candidates that get a sample in a round, out of `field`, which is sorted by time. The field
// narrows from round to round, but nobody is out for good: one whose rivals prove slower than they
// first seemed comes back.
std::vector<Candidate*> runners_of(const std::vector<Candidate*>& field, size_t round,
                                   const Candidate* untuned, bool is_exhaustive) {
  const size_t places = std::max<size_t>(2, field.size() / (round + 1));
  std::vector<Candidate*> runners;
  for (size_t place = 0; place < field.size(); ++place) {
    Candidate* const candidate = field[place];
    // The more samples there are, the smaller the gap that noise could explain.
    const double doubt = 1 + 1 / static_cast<double>(candidate->samples.size());
    const bool has_chance = place < places && candidate->seconds() <= doubt * field[0]->seconds();
    if (candidate->samples.size() < kSamples &&
        (is_exhaustive || has_chance || candidate == untuned))
      runners.push_back(candidate);
  }
  return runners;
}

}  // namespace

void race(std::vector<Candidate>& candidates, bool is_exhaustive, const Track& track) {
  const auto is_in = [](const Candidate& candidate) { return candidate.dropped.empty(); };
  const auto entered = static_cast<double>(std::ranges::count_if(candidates, is_in));
  const double expected = is_exhaustive ? entered * kSamples : 3 * entered + 2 * kSamples;
  double taken = 0;
  const auto count_sample = [&] { track.progress(std::min(++taken / expected, 0.99)); };

  std::vector<Candidate*> field;
  for (Candidate& candidate : candidates) {
    if (!is_in(candidate)) continue;
    track.qualify(candidate);
    count_sample();
    if (is_in(candidate)) field.push_back(&candidate);
  }
  for (size_t round = 1; !field.empty(); ++round) {
    std::ranges::sort(field, {}, [](const Candidate* candidate) { return place_of(*candidate); });
    if (!is_exhaustive && field[0]->samples.size() == kSamples && round >= kSamples) break;
    const std::vector<Candidate*> runners =
        runners_of(field, round, candidates.data(), is_exhaustive);
    if (runners.empty()) break;
    for (Candidate* const runner : runners) {
      runner->add(track.sample(runner->plan));
      count_sample();
    }
  }
  std::ranges::sort(candidates, {}, place_of);
}

}  // namespace plait::tuning
