// One batch, as the engine hands it to the network. It is plain numbers, so that rank 0 can send it
// to the others, which then need no engine of their own.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/range.h"

namespace plait::runtime {

// Consecutive blocks of one sequence, in one pool of the cache. See cache_layout.h.
struct BlockList {
  int32_t first = 0;  // the number of the first, counting from the sequence's start
  std::vector<int32_t> ids;
};

// Consecutive tokens of one sequence: a piece of a prompt, or the next token and some drafts.
struct Chunk {
  int32_t position = 0, count = 0;
  int32_t wanted = 0;             // how many of its last tokens need logits
  std::vector<BlockList> blocks;  // for each pool
};

struct Step {
  std::vector<int32_t> tokens;  // the chunks', one after another
  std::vector<Chunk> chunks;
  std::vector<std::vector<int32_t>> freed;  // for each pool, the blocks that nobody needs any more
};

// A step of only some of the tokens, with the same blocks.
Step part_of(const Step& step, core::Range tokens);

std::vector<int32_t> encode(const Step& step);
Step decode(std::span<const int32_t> words);

}  // namespace plait::runtime
