#include "simulation/simulation.h"

#include <algorithm>
#include <utility>

namespace plait::simulation {

using core::require;

Simulation::Simulation(int workers)
    : stand_in_{{*this, workers}, [this](bool is_working) { note_work(is_working); }},
      outer_(std::exchange(ops::stand_in, &stand_in_)) {}

Simulation::~Simulation() { ops::stand_in = outer_; }

double Simulation::lap() {
  const auto now = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(now - std::exchange(last_lap_, now)).count();
}

void Simulation::note_work(bool is_working) {
  if (std::exchange(is_in_operator_, is_working) != is_working)
    (is_working ? trace_.caller_seconds : trace_.serial_seconds) += lap();
}

void Simulation::run(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& body,
                     bool is_second_step) {
  if (workers <= 1 || is_in_task_ || !is_in_operator_) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  trace_.serial_seconds += lap();
  trace_.steps.push_back({tasks, workers, is_second_step});
  trace_.task_seconds.resize(trace_.task_seconds.size() + tasks);
  const auto seconds = trace_.task_seconds.end() - tasks;
  is_in_task_ = true;
  lap();
  for (int64_t task = 0; task < tasks; ++task) {
    body(task);
    seconds[task] = lap();
  }
  is_in_task_ = false;
}

plait_simulation Simulation::measure(int repeats, const std::function<void()>& calls) {
  std::vector<Trace> traces;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    lap();
    calls();
    trace_.caller_seconds += lap();
    traces.push_back(std::exchange(trace_, {}));
    require(traces.back().steps == traces.front().steps, "repeats is ", repeats,
            ", but the calls did other work in repeat ", repeat, " than in the first");
  }
  std::vector<double> samples(repeats);
  const auto median = [&](const auto& sample) {
    std::ranges::transform(traces, samples.begin(), sample);
    std::ranges::sort(samples);
    return samples[repeats / 2];
  };
  plait_simulation result = {sizeof result, median(&Trace::serial_seconds),
                             median(&Trace::caller_seconds), 0, 0};
  for (int64_t index = 0; const Step& step : traces.front().steps) {
    std::vector<double> busy(step.workers);
    for (const int64_t end = index + step.tasks; index < end; ++index) {
      *std::ranges::min_element(busy) +=
          median([&](const Trace& trace) { return trace.task_seconds[index]; });
    }
    result.seconds += std::ranges::max(busy);
    ++(step.is_after_meeting ? result.meetings : result.fork_joins);
  }
  return result;
}

}  // namespace plait::simulation

plait_status plait_simulate(int32_t workers, int32_t repeats, void (*calls)(void* state),
                            void* state, plait_simulation* simulation) {
  using namespace plait::ops;
  return guard("simulate", [&] {
    require(workers >= 1 && workers <= PLAIT_MAX_THREADS, "workers is ", workers,
            "; expected 1 to ", PLAIT_MAX_THREADS);
    require(repeats >= 1 && repeats <= 1000, "repeats is ", repeats, "; expected 1 to 1000");
    require(calls != nullptr, "calls is missing");
    require_struct("simulation", simulation);
    *simulation = plait::simulation::Simulation(workers).measure(repeats, [&] { calls(state); });
  });
}
