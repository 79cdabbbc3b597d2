// The search and the tuning file: check the arguments, then run.
#include "comm/group.h"
#include "core/per_thread.h"
#include "ops/arguments.h"
#include "ops/guard.h"
#include "tune/file.h"
#include "tune/knobs.h"
#include "tune/search.h"
#include "tune/table.h"

using namespace plait;
using namespace plait::ops;
using core::require;

namespace {

constexpr size_t kMostPlans = 10000;

tuner::Op op_of(const char* name) {
  require(name != nullptr, "problem.op is missing");
  if (const std::optional<size_t> index = tuner::index_of(name, tuner::kOpNames))
    return static_cast<tuner::Op>(*index);
  std::string known;
  for (const std::string_view each : tuner::kOpNames)
    known.append(known.empty() ? "" : ", ").append(each);
  core::fail(PLAIT_INVALID_VALUE, "op is ", tuner::in_quotes(name), "; expected one of ", known);
}

tuner::Problem problem_of(const plait_problem* given, const plait_group* group) {
  require_struct("problem", given);
  const tuner::Op op = op_of(given->op);
  require_dtype("problem", given->dtype);
  const tuner::Sizes sizes = std::to_array(given->sizes);
  const core::Shape shown(sizes.data(), 3);
  const bool is_static = !is_product(op) && op <= tuner::Op::kStaticRes;
  require(std::ranges::min(sizes) >= 1 && std::ranges::max(sizes) <= PLAIT_MAX_MATMUL_SIZE,
          "the sizes are ", shown, "; expected each from 1 to ", PLAIT_MAX_MATMUL_SIZE);
  require(is_product(op) || is_static || sizes[1] <= PLAIT_MAX_STREAMS, "the sizes are ", shown,
          "; expected at most ", PLAIT_MAX_STREAMS, " streams");
  require(!is_collective(op) || group != nullptr, "group is missing, and ", name_of(op),
          " needs one");
  return {op,
          given->dtype,
          device_of("problem", given->device, given->device_index),
          given->transpose_a != 0,
          given->transpose_b != 0,
          sizes,
          group != nullptr ? group->size() : 1};
}

std::optional<std::vector<core::Plan>> plans_of(const char* const* texts,
                                                const std::vector<tuner::Knob>& knobs) {
  if (texts == nullptr) return std::nullopt;
  std::vector<core::Plan> plans;
  for (; *texts != nullptr; ++texts) {
    require(plans.size() < kMostPlans, "plans has more than the limit of ", kMostPlans);
    plans.push_back(tuner::parse_plan(*texts, knobs));
  }
  return plans;
}

}  // namespace

plait_status plait_tune(const plait_problem* given, const plait_tune_options* given_options,
                        plait_group* group, const plait_context* context) {
  return guard("tune", group, [&] {
    const tuner::Problem problem = problem_of(given, group);
    if (given_options != nullptr) require_struct("options", given_options);
    const plait_tune_options options =
        given_options != nullptr ? *given_options : plait_tune_options{};
    require(options.search >= PLAIT_SEARCH_QUICK && options.search <= PLAIT_SEARCH_LIST,
            "options.search is ", options.search, "; expected a plait_search");
    const std::vector<tuner::Knob> knobs = knobs_of(problem.op, problem.device.kind);
    const int threads = context_of(context).executor.threads();
    const tuner::Findings findings = search(problem, plans_of(options.plans, knobs), options, group,
                                            fields_of(context).executor, threads);
    if (options.report == nullptr) return;
    for (const tuner::Candidate& found : findings.candidates) {
      const bool is_untuned = found.plan == core::Plan{} && found.dropped.empty();
      const std::string plan = format_plan(is_untuned ? findings.untuned : found.plan, knobs);
      const plait_candidate candidate = {
          sizeof candidate,         plan.c_str(),
          is_untuned ? 1 : 0,       found.dropped.empty() ? nullptr : found.dropped.c_str(),
          found.seconds(),          found.samples.data(),
          std::ssize(found.samples)};
      options.report(options.state, &candidate);
    }
  });
}

plait_status plait_get_tuning_info(plait_tuning_info* info) {
  return guard("get_tuning_info", [&] {
    require_struct("info", info);
    auto& summary = core::per_thread<tuner::Summary>();
    summary = tuner::summarise();
    info->path = tuner::tuning_path().c_str();
    info->entries = summary.entries;
    info->uses = summary.uses;
    info->problem = summary.problem.c_str();
  });
}
