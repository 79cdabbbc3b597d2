// Keeps the memory of large results that have been freed, for the next result of the same size.
// Fresh pages must be cleared and mapped. It keeps nothing until a user gives it a limit.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdlib>
#include <list>

#include "core/memory.h"

namespace plait::python {

namespace nb = nanobind;

// The GIL guards it.
class ResultCache {
 public:
  // Never destroyed, as arrays may be freed while the process ends.
  static ResultCache& instance() {
    static ResultCache& cache = *new ResultCache;
    return cache;
  }

  [[nodiscard]] bool wants(int64_t bytes) const { return bytes >= kLeastBytes && bytes <= limit_; }

  // A NumPy array of bytes, whose memory comes back here once nothing refers to the array.
  nb::object lend(int64_t bytes) {
    // A list of one block, which can be moved back without allocating.
    auto lent = std::make_unique<Blocks>();
    if (const auto found = std::ranges::find(free_, bytes, &Block::bytes); found != free_.end()) {
      lent->splice(lent->end(), free_, found);
    } else {
      void* const memory = std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
      if (memory == nullptr) throw std::bad_alloc();
      lent->push_back({bytes, core::Buffer(static_cast<std::byte*>(memory))});
    }
    void* const data = lent->front().memory.get();
    const nb::capsule owner(lent.release(), [](void* returned) noexcept {
      const std::unique_ptr<Blocks> block(static_cast<Blocks*>(returned));
      ResultCache& cache = instance();
      cache.free_.splice(cache.free_.begin(), *block);
      cache.set_limit(cache.limit_);
    });
    return nb::cast(nb::ndarray<nb::numpy, uint8_t>(data, {static_cast<size_t>(bytes)}, owner));
  }

  void set_limit(int64_t bytes) {
    limit_ = bytes;
    free_.remove_if([&](const Block& block) { return (bytes -= block.bytes) < 0; });
  }

  void clear() { free_.clear(); }

 private:
  // malloc reuses the pages of smaller blocks by itself.
  static constexpr int64_t kLeastBytes = 32 << 20;
  static constexpr int64_t kPage = 4096;

  struct Block {
    int64_t bytes;
    core::Buffer memory;
  };
  using Blocks = std::list<Block>;

  Blocks free_;  // the newest first
  int64_t limit_ = 0;
};

}  // namespace plait::python
