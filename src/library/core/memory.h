// Aligned buffers, and the workspace that a call borrows from its thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace plait::core {

inline constexpr int64_t kCacheLine = 64;

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Buffer = std::unique_ptr<std::byte, Free>;

// Uninitialised, aligned to a cache line, and on huge pages when large. Throws std::bad_alloc.
Buffer allocate(int64_t bytes);

// Asks for huge pages under large memory that is about to be written for the first time. Faulting
// it in 4 KiB at a time takes longer than a kernel does.
void advise_huge_pages(void* memory, int64_t bytes);

// Hands out uninitialised, aligned memory that lasts until the Workspace ends. The calling thread
// keeps the memory, so that a repeated call allocates nothing and touches no fresh page.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  std::byte* bytes(int64_t count);
  float* floats(int64_t count) { return reinterpret_cast<float*>(bytes(count * 4)); }

 private:
  struct Arena;
  static Arena& this_threads_arena();

  Arena& arena_;
  size_t first_;
};

}  // namespace plait::core
