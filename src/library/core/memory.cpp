#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <span>
#include <vector>

#include "core/per_thread.h"
#include "core/range.h"

namespace plait::core {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

Buffer allocate_aligned(int64_t bytes, int64_t alignment) {
  Buffer buffer(static_cast<std::byte*>(
      std::aligned_alloc(alignment, round_up(std::max<int64_t>(bytes, 1), alignment))));
  if (!buffer) throw std::bad_alloc();
  return buffer;
}

// Whole pages that nobody has touched. A block that fills much of the second-level cache gets a
// huge page, as small ones would fall unevenly into its sets.
KeptBlock untouched_block(int64_t bytes) {
  const int64_t page = bytes >= kHugePage / 8 ? kHugePage : sysconf(_SC_PAGESIZE);
  KeptBlock block = {allocate_aligned(bytes, page), round_up(bytes, page)};
  madvise(block.memory.get(), block.bytes, MADV_DONTNEED);
  if (page == kHugePage) madvise(block.memory.get(), block.bytes, MADV_HUGEPAGE);
  return block;
}

}  // namespace

Buffer allocate(int64_t bytes) {
  const int64_t alignment = bytes >= 2 * kHugePage ? kHugePage : kCacheLine;
  Buffer buffer = allocate_aligned(bytes, alignment);
  advise_huge_pages(buffer.get(), round_up(bytes, alignment));
  return buffer;
}

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kHugePage);
  // Only advice: a kernel that declines costs speed and nothing else.
  madvise(static_cast<std::byte*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

// A call's k-th request always gets the k-th block, which grows to the largest that it has served.
struct Arena {
  std::vector<KeptBlock> blocks;
  size_t used = 0;
  std::vector<std::vector<KeptBlock>> worker_blocks;  // [request][worker]
  size_t workers_used = 0;
};

Workspace::Workspace() : arena_(per_thread<Arena>()), first_(arena_.used) {}

Workspace::~Workspace() { arena_.used = first_; }

std::byte* Workspace::bytes(int64_t count) {
  if (arena_.used == arena_.blocks.size()) arena_.blocks.emplace_back();
  KeptBlock& block = arena_.blocks[arena_.used++];
  if (block.bytes < count || !block.memory) {
    block = {};
    block = {allocate(count), count};
  }
  return block.memory.get();
}

WorkerWorkspace::WorkerWorkspace(int64_t workers, int64_t floats) : arena_(per_thread<Arena>()) {
  if (arena_.workers_used == arena_.worker_blocks.size()) arena_.worker_blocks.emplace_back();
  std::vector<KeptBlock>& blocks = arena_.worker_blocks[arena_.workers_used];
  if (std::ssize(blocks) < workers) blocks.resize(workers);
  for (KeptBlock& block : std::span(blocks).first(workers)) {
    if (block.bytes >= 4 * floats) continue;
    block = {};
    block = untouched_block(4 * floats);
  }
  blocks_ = blocks.data();
  ++arena_.workers_used;
}

WorkerWorkspace::~WorkerWorkspace() { --arena_.workers_used; }

void release_workspaces() {
  Arena& arena = per_thread<Arena>();
  arena.blocks.resize(arena.used);
  arena.worker_blocks.resize(arena.workers_used);
}

}  // namespace plait::core
