// When a level that needs the operating system's permission asks for it. The levels are made up, so
// this needs no AMX.
#include "cpu/level_choice.h"

#include <string_view>
#include <thread>

#include "expect.h"

using plait::cpu::LevelChoice;

namespace {

std::atomic<int> requests = 0;

LevelChoice choose(size_t allowed, bool is_granted) {
  requests = 0;
  const auto grant = +[] { return ++requests > 0; };
  const auto refuse = +[] { return ++requests < 0; };
  return {{{"low", {}}, {"middle", {}}, {"tiles", {}, {}, {}, is_granted ? grant : refuse}},
          allowed};
}

bool is(const plait::cpu::Level& level, std::string_view name) { return level.name == name; }

void a_lower_cap_never_asks() {
  LevelChoice choice = choose(2, true);
  EXPECT(is(choice.expected(), "middle") && is(choice.permitted(), "middle") && requests == 0);
}

void only_the_first_product_asks() {
  LevelChoice choice = choose(3, true);
  EXPECT(is(choice.expected(), "tiles") && requests == 0);
  std::thread other([&] { choice.permitted(); });
  EXPECT(is(choice.permitted(), "tiles"));
  other.join();
  EXPECT(is(choice.permitted(), "tiles") && requests == 1);
}

void a_refusal_lowers_the_level_for_good() {
  LevelChoice choice = choose(3, false);
  EXPECT(is(choice.permitted(), "middle") && is(choice.expected(), "middle"));
  EXPECT(is(choice.permitted(), "middle") && requests == 1);
}

}  // namespace

int main() {
  a_lower_cap_never_asks();
  only_the_first_product_asks();
  a_refusal_lowers_the_level_for_good();
  return failures == 0 ? 0 : 1;
}
