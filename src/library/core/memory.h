// Aligned buffers, and the workspace that a call borrows from its thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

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

// What a thread keeps from call to call, so that a repeated call allocates nothing and touches no
// fresh page.
struct KeptBlock {
  Buffer memory;
  int64_t bytes = 0;
};
struct Arena;

// Hands out uninitialised, aligned memory of the calling thread's, until the Workspace ends.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  std::byte* bytes(int64_t count);
  float* floats(int64_t count) { return reinterpret_cast<float*>(bytes(count * 4)); }

 private:
  Arena& arena_;
  size_t first_;
};

// The same for each worker of one launch. A worker always gets the same pages, and is the first to
// touch them, which puts them on its own NUMA node.
class WorkerWorkspace {
 public:
  WorkerWorkspace(int64_t workers, int64_t floats);
  ~WorkerWorkspace();
  WorkerWorkspace(const WorkerWorkspace&) = delete;
  WorkerWorkspace& operator=(const WorkerWorkspace&) = delete;

  float* operator[](int64_t worker) const {
    return reinterpret_cast<float*>(blocks_[worker].memory.get());
  }

 private:
  Arena& arena_;
  const KeptBlock* blocks_;
};

// Frees what the calling thread keeps, but for what a call in progress holds.
void release_workspaces();

}  // namespace plait::core
