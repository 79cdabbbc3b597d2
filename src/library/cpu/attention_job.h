// What the attention kernel is given.
//
// A query's bits depend only on the keys that it sees, in their order. Each score is one chain of
// multiply-adds along D, and each result one chain along the keys, to which a hidden key would add
// exactly nothing. The softmax's total is exact, and so has no order.
#pragma once

#include "cpu/jobs.h"

namespace plait::cpu {

// One batch item of an array [B, heads, positions, width], whose last axis is adjacent.
using Heads = Rows;  // a position is a token, and a head is a stream

// One head of keys and values in a paged cache, in place of k and v, unless `rows` is null.
struct PagedKeys {
  const std::byte* const* rows = nullptr;
  int64_t key_offset = 0, value_offset = 0;  // from each row, in bytes
};

struct AttentionJob {
  Heads q, k, v, mask, out;
  int64_t queries, keys, key_width, value_width;
  int64_t group;       // query heads for each head of k and v
  const float* sinks;  // or null
  float scale;
  // Query i sees keys from i + first_offset, and before i + end_offset.
  int64_t first_offset, end_offset;
  PagedKeys paged{};
};

// Queries that share a head of k and v, and go through the kernel together.
struct QueryBlock {
  Range positions, heads;
};

// Scores can be shared out by key, their exponentials by row, and the values by so many columns.
enum class AttentionStage : uint8_t { kListKeys, kScore, kExponentiate, kWeigh };
inline constexpr AttentionStage kAttentionStages[] = {
    AttentionStage::kListKeys, AttentionStage::kScore, AttentionStage::kExponentiate,
    AttentionStage::kWeigh};
inline constexpr int64_t kAttentionColumns = 32;

// DeepSeek's indexer, for one token: a key's score is the sum over the heads, in order, of
// weight * max(0, query . key).
struct IndexJob {
  const float* queries;  // [heads, width]
  const float* weights;  // [heads]
  int64_t heads, width;
  const std::byte* const* keys;
  plait_dtype dtype;  // of the keys
};

}  // namespace plait::cpu
