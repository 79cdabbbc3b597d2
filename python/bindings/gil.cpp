#include "gil.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace plait::python {
namespace {

thread_local PyThreadState* released_state = nullptr;
thread_local bool is_last_thread = false;
std::atomic<bool> is_python_ending = false;
std::atomic<int> threads_wanting_gil = 0;  // waiting for it, or in a callback

void take_gil() {
  ++threads_wanting_gil;
  if (is_python_ending && !is_last_thread) {
    --threads_wanting_gil;
    for (;;) pause();
  }
  PyEval_RestoreThread(std::exchange(released_state, nullptr));
}

}  // namespace

WithoutGil::WithoutGil() { released_state = PyEval_SaveThread(); }

WithoutGil::~WithoutGil() {
  take_gil();
  --threads_wanting_gil;
}

WithGil::WithGil() : was_released_(released_state != nullptr) {
  if (was_released_) take_gil();
}

WithGil::~WithGil() {
  if (!was_released_) return;
  released_state = PyEval_SaveThread();
  --threads_wanting_gil;
}

void stop_other_threads() {
  using namespace std::chrono_literals;
  is_last_thread = true;
  is_python_ending = true;
  const WithoutGil released;
  // A callback may never return, and a forked child counts threads that it does not have.
  for (int waited = 0; threads_wanting_gil > 0 && waited < 1000; ++waited)
    std::this_thread::sleep_for(1ms);
}

}  // namespace plait::python
