#include "runtime/cache.h"

#include <utility>

namespace plait::runtime {

void Cache::prepare(const Step& step) {
  blocks_.resize(layout_.pools().size());
  for (size_t pool = 0; pool < blocks_.size(); ++pool) {
    std::vector<core::Buffer>& blocks = blocks_[pool];
    for (const int32_t id : step.freed[pool]) {
      if (id < std::ssize(blocks)) blocks[id].reset();
    }
    for (const Chunk& chunk : step.chunks) {
      for (const int32_t id : chunk.blocks[pool].ids) {
        if (id >= std::ssize(blocks)) blocks.resize(id + 1);
        if (!blocks[id]) blocks[id] = core::allocate(layout_.pools()[pool].block_bytes);
      }
    }
  }
}

std::byte* Cache::row(const Table& table, const Chunk& chunk, int64_t index) const {
  const int64_t tokens = layout_.pools()[table.pool].block_tokens;
  const int64_t block = ((index + 1) * table.rate - 1) / tokens;
  const BlockList& list = chunk.blocks[table.pool];
  return blocks_[table.pool][list.ids[block - list.first]].get() + table.offset +
         (index - block * tokens / table.rate) * table.row_bytes;
}

const std::byte** Cache::list_rows(const Table& table, const Chunk& chunk, core::Range rows,
                                   const std::byte** to) const {
  const int64_t tokens = layout_.pools()[table.pool].block_tokens;
  for (int64_t index = rows.begin; index < rows.end;) {
    const int64_t block_end = core::round_up((index + 1) * table.rate, tokens);
    const int64_t end = core::min(block_end / table.rate, rows.end);
    for (const std::byte* next = row(table, chunk, index); index < end; ++index)
      *to++ = std::exchange(next, next + table.row_bytes);
  }
  return to;
}

}  // namespace plait::runtime
