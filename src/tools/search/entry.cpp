// The C interface's search: checks the arguments, then runs.
#include "comm/group.h"
#include "ops/operands.h"
#include "search/search.h"
#include "tuning/knobs.h"

using namespace plait;
using namespace plait::ops;

namespace {

constexpr size_t kMostPlans = 10000;

tuning::Op op_of(const char* name) {
  require(name != nullptr, "problem.op is missing");
  if (const std::optional<size_t> index = tuning::index_of(name, tuning::kOpNames))
    return static_cast<tuning::Op>(*index);
  std::string known;
  for (const std::string_view each : tuning::kOpNames)
    known.append(known.empty() ? "" : ", ").append(each);
  core::fail(PLAIT_INVALID_VALUE, "op is ", tuning::in_quotes(name), "; expected one of ", known);
}

tuning::Problem problem_of(const plait_problem* given, const plait_group* group) {
  require_struct("problem", given);
  const tuning::Op op = op_of(given->op);
  require_dtype("problem", given->dtype);
  const tuning::Sizes sizes = std::to_array(given->sizes);
  const core::Shape shown(sizes.data(), 3);
  const bool is_static = !is_product(op) && op <= tuning::Op::kStaticRes;
  require(std::ranges::min(sizes) >= 1 && std::ranges::max(sizes) <= PLAIT_MAX_MATMUL_SIZE,
          "the sizes are ", shown, "; expected each from 1 to ", PLAIT_MAX_MATMUL_SIZE);
  const bool is_linear = family_of(op) == tuning::Family::kLinear;
  require(!is_linear || given->device == PLAIT_CPU, "op is ", name_of(op),
          ", which has a kernel only on the CPU");
  require(!name_of(op).ends_with("fp4") || sizes[1] % 2 == 0, "the sizes are ", shown,
          "; expected an even K for MXFP4");
  require(is_product(op) || is_linear || is_static || sizes[1] <= PLAIT_MAX_STREAMS,
          "the sizes are ", shown, "; expected at most ", PLAIT_MAX_STREAMS, " streams");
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
                                                const std::vector<tuning::Knob>& knobs) {
  if (texts == nullptr) return std::nullopt;
  std::vector<core::Plan> plans;
  for (; *texts != nullptr; ++texts) {
    require(plans.size() < kMostPlans, "plans has more than the limit of ", kMostPlans);
    plans.push_back(tuning::parse_plan(*texts, knobs));
  }
  return plans;
}

}  // namespace

plait_status plait_tune(const plait_problem* given, const plait_tune_options* given_options,
                        plait_group* group, const plait_context* context) {
  return guard("tune", group, [&] {
    const tuning::Problem problem = problem_of(given, group);
    if (given_options != nullptr) require_struct("options", given_options);
    const plait_tune_options options =
        given_options != nullptr ? *given_options : plait_tune_options{};
    require(options.search >= PLAIT_SEARCH_QUICK && options.search <= PLAIT_SEARCH_SAVED,
            "options.search is ", options.search, "; expected a plait_search");
    const std::vector<tuning::Knob> knobs = knobs_of(problem.op, problem.device.kind);
    const Operands checked(context);
    const tuning::Findings findings =
        search(problem, plans_of(options.plans, knobs), options, group, checked.given.executor,
               checked.context.executor.threads());
    if (options.report == nullptr) return;
    for (const tuning::Candidate& found : findings.candidates) {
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
