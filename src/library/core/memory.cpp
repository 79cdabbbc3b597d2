#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <vector>

#include "core/per_thread.h"
#include "core/range.h"

namespace plait::core {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

}  // namespace

Buffer allocate(int64_t bytes) {
  const int64_t alignment = bytes >= 2 * kHugePage ? kHugePage : kCacheLine;
  const int64_t rounded = round_up(std::max<int64_t>(bytes, 1), alignment);
  Buffer buffer(static_cast<std::byte*>(std::aligned_alloc(alignment, rounded)));
  if (!buffer) throw std::bad_alloc();
  advise_huge_pages(buffer.get(), rounded);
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
struct Workspace::Arena {
  struct Block {
    Buffer memory;
    int64_t bytes = 0;
  };
  std::vector<Block> blocks;
  size_t used = 0;
};

Workspace::Arena& Workspace::this_threads_arena() { return per_thread<Arena>(); }

Workspace::Workspace() : arena_(this_threads_arena()), first_(arena_.used) {}

Workspace::~Workspace() { arena_.used = first_; }

std::byte* Workspace::bytes(int64_t count) {
  if (arena_.used == arena_.blocks.size()) arena_.blocks.emplace_back();
  Arena::Block& block = arena_.blocks[arena_.used++];
  if (block.bytes < count || !block.memory) {
    block = {};
    block = {allocate(count), count};
  }
  return block.memory.get();
}

}  // namespace plait::core
