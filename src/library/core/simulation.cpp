#include "core/simulation.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

namespace plait::core {
namespace {

thread_local Simulation* the_simulation = nullptr;

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Simulation::Simulation(int workers)
    : workers_(workers), outer_(std::exchange(the_simulation, this)) {}

Simulation::~Simulation() { the_simulation = outer_; }

Simulation* Simulation::current() { return the_simulation; }

void Simulation::run(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& body) {
  if (workers <= 1 || is_in_task_) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  const double start = seconds_now();
  std::vector<double> busy(workers);
  is_in_task_ = true;
  for (int64_t task = 0; task < tasks; ++task) {
    double& worker = *std::ranges::min_element(busy);
    const double before = seconds_now();
    body(task);
    worker += seconds_now() - before;
  }
  is_in_task_ = false;
  ++fork_joins;
  saved_seconds += seconds_now() - start - std::ranges::max(busy);
}

}  // namespace plait::core
