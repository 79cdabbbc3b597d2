#include "runtime/engine/blocks.h"

namespace plait::runtime {

Block BlockAllocator::take(size_t pool) {
  struct Lease {
    Lease(BlockAllocator& from, size_t of_pool) : allocator(from), pool(of_pool) {
      Ids& ids = allocator.ids_[pool];
      if (ids.free.empty()) {
        // With room for every id, giving one back cannot fail.
        if (ids.free.capacity() <= static_cast<size_t>(ids.count))
          ids.free.reserve(2 * ids.count + 1);
        ids.free.push_back(ids.count++);
      }
      id = ids.free.back();
      ids.free.pop_back();
      ids.collected = std::min(ids.collected, ids.free.size());
      allocator.used_bytes_ += allocator.pools_[pool].block_bytes;
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      allocator.ids_[pool].free.push_back(id);
      allocator.used_bytes_ -= allocator.pools_[pool].block_bytes;
    }

    BlockAllocator& allocator;
    size_t pool;
    int32_t id;
  };
  const auto lease = std::make_shared<Lease>(*this, pool);
  return {lease, &lease->id};
}

std::vector<std::vector<int32_t>> BlockAllocator::collect_freed() {
  std::vector<std::vector<int32_t>> freed;
  for (Ids& ids : ids_) {
    freed.emplace_back(ids.free.begin() + static_cast<int64_t>(ids.collected), ids.free.end());
    ids.collected = ids.free.size();
  }
  return freed;
}

}  // namespace plait::runtime
