#include "search/search.h"

#include <cmath>
#include <map>

#include "common/lockstep.h"
#include "search/race.h"
#include "search/space.h"
#include "search/workload.h"
#include "tuning/file.h"
#include "tuning/knobs.h"
#include "tuning/table.h"

namespace plait::tuning {
namespace {

using core::Plan;

// Shorter calls are timed in runs of about this long.
constexpr double kSampleSeconds = 1e-3;

// Runs a workload under one plan after another, on every rank at once.
class Stopwatch {
 public:
  Stopwatch(const Problem& problem, Workload& workload, const Lockstep& ranks)
      : knobs_(knobs_of(problem.op, problem.device.kind)), workload_(workload), ranks_(ranks) {
    ranks.on_all_ranks([&] { workload.fill(ranks.rank()); });
    time({}, 1);  // touches fresh memory
    ranks.on_all_ranks([&] { workload.expect_these_results(); });
    untuned_ = chosen();
    calls_ = static_cast<int64_t>(std::ceil(kSampleSeconds / std::max(time({}, 1), 1e-6)));
  }

  [[nodiscard]] const Plan& untuned() const { return untuned_; }
  [[nodiscard]] const Key& key() const { return trial_.key; }

  double sample(const Plan& plan) {
    // Threads fall asleep, and data moves to other caches, while another plan runs.
    if (calls_ > 1) time(plan, core::divide_up(calls_, 4));
    return time(plan, calls_);
  }

  void qualify(Candidate& candidate) {
    ranks_.on_all_ranks([&] { workload_.spoil_results(); });
    const double seconds = sample(candidate.plan);
    if (ranks_.max_over_ranks([&] { return workload_.has_expected_results() ? 0 : 1; }) > 0) {
      candidate.dropped = "its result is WRONG: the bits are not the untuned call's";
    } else if (const auto [twin, is_new] = seen_.emplace(chosen(), candidate.plan); !is_new) {
      candidate.dropped =
          "it comes to the same as " +
          (twin->second == Plan{} ? "the untuned plan" : format_plan(twin->second, knobs_));
    } else {
      candidate.add(seconds);
    }
  }

 private:
  double time(const Plan& plan, int64_t calls) {
    trial_ = {plan};
    const Trial::Scope scope(trial_);
    return ranks_.max_over_ranks([&] { return workload_.run(calls); });
  }

  // As the first rank has it, since ranks with other threads or shares may differ.
  [[nodiscard]] Plan chosen() const {
    Plan plan;
    for (const Knob& knob : knobs_) plan.*knob.member = trial_.chosen.*knob.member;
    return ranks_.from_first_rank(plan);
  }

  std::vector<Knob> knobs_;
  Workload& workload_;
  const Lockstep& ranks_;
  Trial trial_;
  Plan untuned_;
  int64_t calls_ = 1;
  std::map<Plan, Plan> seen_;  // what plans have come to, and the first that did
};

}  // namespace

Findings search(const Problem& problem, const std::optional<std::vector<Plan>>& plans,
                const plait_tune_options& options, plait_group* group,
                const plait_executor* executor, int threads) {
  const Lockstep ranks(group);
  const auto [m, k, n] = problem.sizes;
  ranks.agree("tune", {static_cast<int64_t>(problem.op), problem.dtype, problem.device.kind, m, k,
                       n, options.search, plans ? std::ssize(*plans) : -1});
  Findings findings = {{{}}, {}};
  std::vector<Candidate>& candidates = findings.candidates;
  Workload workload(problem, group, executor);
  const bool only_asks = options.search == PLAIT_SEARCH_SAVED;
  const bool saves = options.dry_run == 0 && !only_asks && ranks.is_first_of_host();
  ranks.on_all_ranks([&] {
    workload.require_room(ranks.host_ranks());
    if (saves) require_writable(tuning_path());
  });
  if (only_asks) {
    // Only a real call can tell its key, so the stopwatch makes one.
    const Stopwatch stopwatch(problem, workload, ranks);
    const auto plan = ranks.from_first_rank(saved_plan(problem.device, stopwatch.key()));
    return {plan ? std::vector<Candidate>{{*plan}} : std::vector<Candidate>{}, stopwatch.untuned()};
  }
  // Ranks may differ in their threads and their CPUs, so all take the first one's candidates.
  std::vector<Candidate> own = plans ? std::vector<Candidate>() : candidates_for(problem, threads);
  for (const Plan& plan : plans.value_or(std::vector<Plan>())) own.push_back({plan});
  own.resize(ranks.from_first_rank(own.size()));
  for (const Candidate& candidate : own) {
    candidates.push_back({ranks.from_first_rank(candidate.plan),
                          ranks.from_first_rank(ShortText(candidate.dropped)).text()});
  }
  if (options.search == PLAIT_SEARCH_LIST) return findings;

  Stopwatch stopwatch(problem, workload, ranks);
  const auto progress = [&](double done) {
    ranks.on_all_ranks([&] {
      if (options.progress == nullptr || options.progress(options.state, done) == 0) return;
      core::fail(PLAIT_RUNTIME_ERROR, "the search was interrupted");
    });
  };
  race(candidates, options.search == PLAIT_SEARCH_EXHAUSTIVE,
       {[&](Candidate& candidate) { stopwatch.qualify(candidate); },
        [&](const Plan& plan) { return stopwatch.sample(plan); }, progress});
  const Candidate& best = candidates[0];
  if (!best.dropped.empty()) core::fail(PLAIT_RUNTIME_ERROR, "no plan gave the same result twice");
  ranks.on_all_ranks([&] {
    if (saves) save(problem.device, stopwatch.key(), best.plan, best.seconds());
  });
  findings.untuned = stopwatch.untuned();
  return findings;
}

}  // namespace plait::tuning
