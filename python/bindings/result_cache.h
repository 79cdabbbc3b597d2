// Keeps the memory of large results for the next result of the same size. Fresh pages must be
// cleared and mapped, which can take as long as the operator that fills them.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <deque>

#include "core/memory.h"

namespace plait::python {

namespace nb = nanobind;

// The GIL guards it.
class ResultCache {
 public:
  // Below this, malloc reuses its own pages well enough.
  static constexpr int64_t kLeastBytes = 1 << 20;

  struct Block {
    int64_t bytes = 0;
    core::Buffer memory;  // NumPy's, which it has freed
    nb::object storage;   // or torch's, which a tensor may still be using
    int64_t address = 0;  // where that storage's data was
  };

  // Never destroyed, as arrays may be freed while the process ends.
  static ResultCache& instance() {
    static ResultCache& cache = *new ResultCache;
    return cache;
  }

  [[nodiscard]] bool wants(int64_t bytes) const { return bytes >= kLeastBytes && bytes <= limit_; }

  // The newest suitable block, which is the likeliest to be in cache, or else an empty one. Calling
  // Python lets other threads in, so a block is taken out before it is judged.
  template <class IsFree>
  Block take(int64_t bytes, bool is_storage, const IsFree& is_free) {
    for (auto left = std::ssize(blocks_); left > 0;
         left = std::min(left - 1, std::ssize(blocks_))) {
      const auto found = blocks_.begin() + left - 1;
      if (found->bytes != bytes || found->storage.is_valid() != is_storage) continue;
      if (is_storage && Py_REFCNT(found->storage.ptr()) > 1) continue;
      Block block = std::move(*found);
      blocks_.erase(found);
      bytes_ -= bytes;
      if (is_free(block)) return block;
      blocks_.insert(blocks_.begin() + std::min(left - 1, std::ssize(blocks_)), std::move(block));
      bytes_ += bytes;
    }
    return {};
  }

  void keep(Block block) {
    bytes_ += blocks_.emplace_back(std::move(block)).bytes;
    shrink_to(limit_);
  }

  void set_limit(int64_t bytes) {
    limit_ = bytes;
    shrink_to(limit_);
  }

  void shrink_to(int64_t bytes) {
    while (bytes_ > bytes || blocks_.size() > kMostBlocks) {
      const Block oldest = std::move(blocks_.front());
      blocks_.pop_front();
      bytes_ -= oldest.bytes;
    }
  }

 private:
  static constexpr size_t kMostBlocks = 64;

  std::deque<Block> blocks_;
  int64_t bytes_ = 0;
  int64_t limit_ = 512 << 20;
};

}  // namespace plait::python
