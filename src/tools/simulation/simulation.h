// Runs tasks one by one, and works out how long more workers than this machine has would need.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

#include "ops/operands.h"

namespace plait::simulation {

// While one exists, it takes the place of every executor of the thread that made it.
class Simulation final : public core::SerialExecutor {
 public:
  explicit Simulation(int workers);
  ~Simulation() override;

  void run(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& body,
           bool is_second_step) override;

  // Calls it `repeats` times, and takes the median of each task's times, as an interruption that
  // lands in one of many tasks would otherwise decide the whole. Each task then goes to the worker
  // that would be free first.
  plait_simulation measure(int repeats, const std::function<void()>& calls);

 private:
  struct Step {
    bool operator==(const Step&) const = default;

    int64_t tasks, workers;
    bool is_after_meeting;
  };

  // Of one repeat.
  struct Trace {
    std::vector<Step> steps;
    std::vector<double> task_seconds;
    double serial_seconds = 0;  // in operators, outside their tasks
    double caller_seconds = 0;
  };

  // Since the last lap.
  double lap();
  // An operator's time runs from the end of its checks to its return.
  void note_work(bool is_working);

  ops::StandIn stand_in_;
  const ops::StandIn* outer_;
  Trace trace_;
  std::chrono::steady_clock::time_point last_lap_;
  bool is_in_operator_ = false;
  bool is_in_task_ = false;
};

}  // namespace plait::simulation
