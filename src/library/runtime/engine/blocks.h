// Who holds which blocks of the cache. A block is freed when its last holder lets go of it.
#pragma once

#include <deque>
#include <memory>

#include "runtime/cache_layout.h"
#include "runtime/step.h"

namespace plait::runtime {

using Block = std::shared_ptr<const int32_t>;  // to its id within its pool

// It must outlive the blocks that it hands out.
class BlockAllocator {
 public:
  explicit BlockAllocator(const CacheLayout& layout)
      : pools_(layout.pools()), ids_(pools_.size()) {}

  [[nodiscard]] const std::vector<Pool>& pools() const { return pools_; }
  [[nodiscard]] int64_t used_bytes() const { return used_bytes_; }

  Block take(size_t pool);
  // The blocks that have been freed since the last call, and not taken again.
  std::vector<std::vector<int32_t>> collect_freed();

 private:
  struct Ids {
    int32_t count = 0;
    std::vector<int32_t> free;  // those that still have their memory are last,
    size_t collected = 0;       // from here on
  };

  const std::vector<Pool>& pools_;
  std::vector<Ids> ids_;
  int64_t used_bytes_ = 0;
};

// Consecutive blocks of a sequence, in one pool.
struct HeldBlocks {
  [[nodiscard]] int64_t end() const { return first + std::ssize(blocks); }

  // Of those that it holds.
  [[nodiscard]] HeldBlocks some(core::Range numbers) const {
    return {numbers.begin,
            {blocks.begin() + (numbers.begin - first), blocks.begin() + (numbers.end - first)}};
  }

  // Lets go of all but `numbers`.
  void keep(core::Range numbers) {
    for (; first < numbers.begin && !blocks.empty(); ++first) blocks.pop_front();
    first = numbers.begin;
    if (end() > numbers.end) blocks.resize(length(numbers));
  }

  int64_t first = 0;
  std::deque<Block> blocks;
};

}  // namespace plait::runtime
