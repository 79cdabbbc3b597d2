#include "runtime/cache_layout.h"

#include <numeric>

#include "core/memory.h"

namespace plait::runtime {

Table CacheLayout::add_table(Reach reach, int64_t row_bytes, int64_t lines, int64_t rate) {
  if (reach.tokens >= kForever.tokens) reach = kForever;
  auto pool = std::ranges::find(pools_, reach, &Pool::reach);
  if (pool == pools_.end()) {
    // Rows that wait for their group to fill are large, so their blocks are no longer than a group.
    const int64_t tokens = reach.unit > 1 ? std::gcd(reach.unit, page_tokens) : page_tokens;
    pool = pools_.insert(pool, {reach, tokens});
  }
  const int64_t line_bytes =
      core::round_up(core::divide_up(pool->block_tokens, rate) * row_bytes, core::kCacheLine);
  const Table table = {static_cast<size_t>(pool - pools_.begin()), pool->block_bytes, row_bytes,
                       rate, line_bytes};
  pool->block_bytes += lines * line_bytes;
  return table;
}

int64_t CacheLayout::bytes_of_sequence(int64_t tokens) const {
  int64_t bytes = 0;
  for (const Pool& pool : pools_) {
    // What it reaches may start and end inside a block, and so may the tokens that it adds.
    const int64_t most = (pool.reach.tokens + pool.reach.unit) / pool.block_tokens + 3;
    bytes += core::min(core::divide_up(tokens, pool.block_tokens), most) * pool.block_bytes;
  }
  return bytes;
}

int64_t CacheLayout::bytes_of_step(int64_t step_tokens) const {
  int64_t bytes = 0;
  for (const Pool& pool : pools_) {
    if (pool.reach != kForever) bytes += step_tokens / pool.block_tokens * pool.block_bytes;
  }
  return bytes;
}

}  // namespace plait::runtime
