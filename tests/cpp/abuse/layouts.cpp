// Every operator on seeded shapes, types, strides and alignments, between guard pages. The
// arguments are the instruction-set level, and the number of cases for each operator.
#include <cstdlib>

#include "../expect.h"
#include "../level.h"
#include "guarded_array.h"

int main(int argc, char** argv) try {
  if (argc > 1 && !use_level(argv[1])) return kSkipped;
  const uint64_t cases = argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 100;
  plait_set_num_threads(3);
  uint64_t seed = 0;
  for (const abuse::Operator& op : abuse::kOperators) {
    for (uint64_t k = 0; k < cases; ++k) EXPECT(abuse::Case(op, ++seed).passes());
  }
  return failures != 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::printf("FAILED %s\n", error.what());
  return 1;
}
