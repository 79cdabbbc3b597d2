// The memory of the cache's blocks. The engine decides which block is whose.
#pragma once

#include "core/memory.h"
#include "runtime/cache_layout.h"
#include "runtime/step.h"

namespace plait::runtime {

class Cache {
 public:
  explicit Cache(const CacheLayout& layout) : layout_(layout) {}

  // Frees the blocks that the step gives up, and allocates those that it is the first to use.
  void prepare(const Step& step);

  // Of the first line.
  [[nodiscard]] std::byte* row(const Table& table, const Chunk& chunk, int64_t index) const;
  // Writes the address of each of `rows`, and returns the end of that list.
  const std::byte** list_rows(const Table& table, const Chunk& chunk, core::Range rows,
                              const std::byte** to) const;

 private:
  const CacheLayout& layout_;
  std::vector<std::vector<core::Buffer>> blocks_;  // [pool][id]
};

}  // namespace plait::runtime
