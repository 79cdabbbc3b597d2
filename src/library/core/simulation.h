// Runs tasks one by one, and works out how long more workers than this machine has would need.
#pragma once

#include <cstdint>
#include <functional>

namespace plait::core {

// While one exists, it takes the place of every executor of the thread that made it.
class Simulation {
 public:
  explicit Simulation(int workers);
  ~Simulation();
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  static Simulation* current();

  [[nodiscard]] int workers() const { return workers_; }

  // Times each task, and gives it to the worker that would be free first.
  void run(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& body);

  double saved_seconds = 0;  // by which the workers would have finished sooner
  int64_t fork_joins = 0;

 private:
  int workers_;
  Simulation* outer_;
  bool is_in_task_ = false;
};

}  // namespace plait::core
