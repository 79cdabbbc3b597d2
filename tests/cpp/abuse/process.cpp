// Calls from many threads at once, after fork, and while the process ends. It is also built with
// ThreadSanitizer.
#include <sys/wait.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "../expect.h"
#include "guarded_array.h"

namespace {

bool every_operator_passes(uint64_t seed) {
  return std::ranges::all_of(abuse::kOperators, [&](const abuse::Operator& op) {
    return abuse::Case(op, ++seed).passes();
  });
}

bool passes_in_a_child(uint64_t seed) {
  const pid_t child = fork();
  if (child == 0) _exit(every_operator_passes(seed) ? 0 : 1);
  int status = 1;
  return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

// With an argument it does not fork, which sanitizers forbid to a process that has threads.
int main(int argc, char** /*argv*/) {
  std::atexit([] {
    if (!every_operator_passes(0)) _exit(1);
  });
  std::atomic<int> failed = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(6);
    for (int thread = 0; thread < 6; ++thread) {
      threads.emplace_back([&, thread] {
        plait_set_num_threads(2 + thread % 3);
        failed += every_operator_passes(uint64_t{100} * thread) ? 0 : 1;
      });
    }
    for (uint64_t seed = 1000; seed < 1004 && argc == 1; ++seed) EXPECT(passes_in_a_child(seed));
  }
  EXPECT(failed == 0 && every_operator_passes(0));
  return failures != 0 ? 1 : 0;
}
