// Lanes keep one order of exchanges whatever the timing, and an error anywhere ends them all.
#include "runtime/lanes.h"

#include <string>
#include <utility>

#include "expect.h"
#include "ranks.h"

namespace {

using plait::runtime::Lanes;

// Lane `k` makes 3 - k exchanges. The computations and the exchanges each keep a log, with no lock.
void test_order() {
  const std::thread::id caller = std::this_thread::get_id();
  for (size_t slow = 0; slow < 3; ++slow) {
    std::string computed, exchanged;
    Lanes lanes(3);
    lanes.run([&](size_t lane) {
      const Lanes::Work exchange = [&] {
        if (lane == slow) std::this_thread::sleep_for(std::chrono::milliseconds(2));
        exchanged += std::this_thread::get_id() == caller ? std::to_string(lane) : "elsewhere";
      };
      if (lane == 2) lanes.pause(lane);
      for (size_t count = lane; count < 3; ++count) {
        computed += std::to_string(lane);
        lanes.pause(lane, &exchange);
      }
    });
    EXPECT(computed == "010120");
    EXPECT(exchanged == computed);
  }
}

void test_errors() {
  for (int culprit = 0; culprit < 6; ++culprit) {
    const auto fail_if = [&](size_t number) {
      if (std::cmp_equal(number, culprit)) throw std::runtime_error("on purpose");
    };
    Lanes lanes(3);
    EXPECT(fails_with("on purpose", [&] {
      lanes.run([&](size_t lane) {
        const Lanes::Work exchange = [&] { fail_if(lane); };
        while (true) {
          lanes.pause(lane, &exchange);
          fail_if(3 + lane);
        }
      });
    }));
  }
}

}  // namespace

int main() try {
  test_order();
  test_errors();
  return failures != 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::printf("FAILED %s\n", error.what());
  return 1;
}
