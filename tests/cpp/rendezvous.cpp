// A host's first rank closes its socket just after it has sent the memory, while the other polls.
// The window in which that can be taken for a failure is narrow, so they meet many times.
#include "comm/rendezvous.h"

#include <unistd.h>

#include <future>

#include "expect.h"

int main() {  // NOLINT(bugprone-exception-escape): which fails the test, as it should
  constexpr int kMeetings = 30000;
  constexpr int64_t kBytes = 4096;
  for (int meeting = 0; meeting < kMeetings && failures == 0; ++meeting) {
    const std::string name = plait::comm::random_name();
    const auto size_seen_by = [&](int rank) {
      const auto memory = plait::comm::share_memory(name, {0, 1}, rank, kBytes, {60, {}, {}});
      return lseek(memory, 0, SEEK_END);
    };
    std::future<off_t> first = std::async(std::launch::async, size_seen_by, 0);
    EXPECT(size_seen_by(1) == kBytes && first.get() == kBytes);
  }
  return failures != 0 ? 1 : 0;
}
