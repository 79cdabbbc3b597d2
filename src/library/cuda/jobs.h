// What the kernels are given: plain pointers and strides, in the few layouts that they handle.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/calls.h"
#include "core/range.h"

namespace plait::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarp;

// A thread moves this many adjacent columns at once. Every width below is a multiple of it.
inline constexpr int kPack = 8;

// Rows of adjacent elements that start on 16-byte boundaries, one for each token and stream.
struct Rows {
  std::byte* data = nullptr;
  plait_dtype dtype = PLAIT_NO_DTYPE;  // for an absent operand
  int64_t token_stride = 0;
  int64_t stream_stride = 0;

  PLAIT_INLINE explicit operator bool() const { return dtype != PLAIT_NO_DTYPE; }
  template <class T>
  [[nodiscard]] PLAIT_INLINE T* at(int64_t token, int64_t stream, int64_t column) const {
    return reinterpret_cast<T*>(data) + token * token_stride + stream * stream_stride + column;
  }
};

// A few numbers [i] or [i, j] for each token, of any type and at any strides.
struct Numbers {
  std::byte* data = nullptr;
  plait_dtype dtype = PLAIT_NO_DTYPE;  // for an absent operand
  int64_t token_stride = 0;
  int64_t i_stride = 0;
  int64_t j_stride = 0;

  PLAIT_INLINE explicit operator bool() const { return dtype != PLAIT_NO_DTYPE; }
  [[nodiscard]] PLAIT_INLINE int64_t offset(int64_t token, int64_t i, int64_t j) const {
    return token * token_stride + i * i_stride + j * j_stride;
  }
  template <class T>
  [[nodiscard]] PLAIT_INLINE T* at(int64_t token, int64_t i, int64_t j) const {
    return reinterpret_cast<T*>(data) + offset(token, i, j);
  }
  [[nodiscard]] PLAIT_INLINE Numbers from(int64_t i) const {
    return {data + i * i_stride * core::size_of(dtype), dtype, token_stride, i_stride, j_stride};
  }
};

inline Numbers fp32_numbers(float* data, int64_t token_stride) {
  return {reinterpret_cast<std::byte*>(data), PLAIT_FP32, token_stride, 1, 0};
}

struct Extent {
  int64_t tokens = 0;
  int64_t streams = 0;
  int64_t width = 0;       // padded with zeros to whole packs
  int64_t true_width = 0;  // for means
};

// u may have any type. Without pre it is the streams' mean.
struct MixJob {
  Extent extent;
  Rows x, u;
  Numbers pre;
};

struct PostJob {
  Extent extent;
  Rows y, x, out;
  Numbers post, comb;
};

// The tensor cores take eight tokens at a time: a tile. A block takes one chunk of the columns of
// up to four streams, and keeps that much of up to 24 rows of fn in its registers. These constants
// shape the tree of sums, so none is a knob.
inline constexpr int kTileTokens = 8;
inline constexpr int kChunk = kThreads / kTileTokens * kPack;
inline constexpr int kGroupStreams = 4;
inline constexpr int kGroupRows = 24;

// The projection's partial sums: [tile][part][1 + logits][token]. A part is one chunk of one group
// of streams, and its first entry is the sum of squares.
struct PartialSums {
  float* data = nullptr;
  int parts = 0;
  int logits = 0;

  [[nodiscard]] PLAIT_INLINE int part_stride() const { return (1 + logits) * kTileTokens; }
  [[nodiscard]] PLAIT_INLINE float* at(int64_t tile, int part) const {
    return data + (tile * parts + part) * part_stride();
  }
};

// How the projection becomes logits. A mean head has none.
struct Gates {
  int logits = 0;
  Numbers scale, base;
  core::Variant variant{};
};

struct Norm {
  Rows weight;
  float eps = 0;
};

// How many tiles a block of the projection holds, beside the one that it works on.
struct RingShape {
  int ahead = 1;  // on their way
  int lag = 0;    // waiting for their mix

  [[nodiscard]] PLAIT_INLINE int slots() const { return ahead + 1 + lag; }
};

struct PreJob {
  Extent extent;
  PostJob first;  // the fused post, which writes x, if it has an `out`
  Rows source;    // what the projection reads: the post's x, or else x itself
  Rows x, fn, u;  // fn's rows take the place of tokens
  Gates gates;
  Norm norm;
  Numbers pre, post, comb, saved;
  PartialSums sums;
  RingShape ring;
  int block_sets = 1;           // of blocks. Each takes every `block_sets`-th tile
  uint64_t* mailbox = nullptr;  // zeroed. Given one, the block sets also mix
};

struct SinkhornJob {
  int64_t tokens = 0;
  int64_t streams = 0;
  core::Variant variant{};
  Numbers logits, comb;
};

}  // namespace plait::cuda
