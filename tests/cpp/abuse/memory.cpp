// Refuses each of a call's allocations in turn. The call must say so, or do without, and the next
// call must work.
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <thread>

#include "../expect.h"
#include "guarded_array.h"

namespace {

// How many more succeed. Negative for all.
std::atomic<int> allowance = -1;

void* allocate(size_t alignment, size_t bytes) {
  if (allowance == 0) return nullptr;
  if (allowance > 0) --allowance;
  void* memory = nullptr;
  return posix_memalign(&memory, std::max(alignment, sizeof memory), bytes) == 0 ? memory : nullptr;
}

}  // namespace

// These take the place of the system's, for the library too.
extern "C" PLAIT_API void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return allocate(alignment, bytes);
}

void* operator new(size_t bytes) {
  if (void* const memory = allocate(alignof(std::max_align_t), bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

int main() {
  plait_set_num_threads(3);
  uint64_t seed = 0;
  for (const abuse::Operator& op : abuse::kOperators) {
    int refusals = 0;
    for (int round = 0; round < 3; ++round) {
      abuse::Case call(op, ++seed);
      plait_status status = PLAIT_OUT_OF_MEMORY;
      for (int allowed = 0; status == PLAIT_OUT_OF_MEMORY; ++allowed) {
        std::jthread([&] {  // which has no workspace yet
          allowance = allowed;
          status = call.run();
          allowance = -1;
          refusals += status == PLAIT_OUT_OF_MEMORY ? 1 : 0;
          EXPECT(status == PLAIT_OK ? call.has_right_results()
                                    : status == PLAIT_OUT_OF_MEMORY && call.passes());
        })
            .join();
      }
    }
    EXPECT(refusals > 3);
  }
  return failures != 0 ? 1 : 0;
}
