// What the cache holds, and where.
//
// A table is one kind of row that one layer keeps: its keys and values, say, or its compressed
// entries. Tables whose rows are needed for equally long form a pool. A pool is cut into blocks of
// consecutive tokens, and a block has those tokens' rows of all the pool's tables.
//
// A page is the unit in which sequences share a prefix. It is a whole number of any pool's blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/range.h"
#include "plait/plait.h"

namespace plait::runtime {

// How far back rows are needed: to the start of the present group of `unit` tokens, and `tokens`
// before that.
struct Reach {
  int64_t tokens = PLAIT_MAX_POSITIONS;
  int64_t unit = 1;

  bool operator==(const Reach&) const = default;
  [[nodiscard]] int64_t first_needed(int64_t position) const {
    return std::max<int64_t>(position / unit * unit - tokens, 0);
  }
};

inline constexpr Reach kForever;

struct Pool {
  Reach reach;
  int64_t block_tokens;
  int64_t block_bytes = 0;

  // The blocks that a sequence needs in order to add these tokens.
  [[nodiscard]] core::Range blocks_for(core::Range tokens) const {
    return {reach.first_needed(tokens.begin) / block_tokens,
            core::divide_up(tokens.end, block_tokens)};
  }
};

struct Table {
  size_t pool;
  int64_t offset;  // in a block
  int64_t row_bytes;
  int64_t rate;        // tokens for each row. A row lies in the block of its last token
  int64_t line_bytes;  // from a row of one line, such as a head's keys, to the same row of the next
};

class CacheLayout {
 public:
  // A family whose rows stand for many tokens sets a longer one, before it adds any table.
  int64_t page_tokens = 32;

  Table add_table(Reach reach, int64_t row_bytes, int64_t lines = 1, int64_t rate = 1);

  [[nodiscard]] const std::vector<Pool>& pools() const { return pools_; }

  // The most that a sequence holds on its way to this length, and what all the sequences of a step
  // may need beyond that while it runs.
  [[nodiscard]] int64_t bytes_of_sequence(int64_t tokens) const;
  [[nodiscard]] int64_t bytes_of_step(int64_t step_tokens) const;

 private:
  std::vector<Pool> pools_;
};

}  // namespace plait::runtime
