// A context that claims any number of threads, and runs their shares one by one, last first.
#pragma once

#include "plait/plait.hpp"

namespace plait::check {

// Points into itself, so it stays where it was made.
class Threads : public Context {
 public:
  explicit Threads(int32_t count) : own_{sizeof own_, run_backwards, nullptr, count} {
    executor = &own_;
  }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() = default;

 private:
  static int32_t run_backwards(void* /*state*/, int64_t count, plait_task task, void* argument) {
    for (int64_t share = count; share > 0; --share) task(share - 1, share, argument);
    return 0;
  }

  plait_executor own_;
};

}  // namespace plait::check
