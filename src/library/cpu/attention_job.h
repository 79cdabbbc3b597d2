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

struct AttentionJob {
  Heads q, k, v, mask, out;
  int64_t queries, keys, key_width, value_width;
  int64_t group;       // query heads for each head of k and v
  const float* sinks;  // or null
  float scale;
  // Query i sees keys from i + first_offset, and before i + end_offset.
  int64_t first_offset, end_offset;
  const int32_t* slots = nullptr;  // unless null, where in k and v each key is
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

}  // namespace plait::cpu
