// What the kernels are given: plain pointers and strides, in the few layouts that they handle.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/calls.h"
#include "core/range.h"

namespace plait::cpu {

using core::part_of;
using core::Range;

// The projection sums this many columns of every stream at a time, then adds those sums in order.
// It shapes the tree of sums, so it is a constant and never a knob.
inline constexpr int64_t kChunk = 512;

// The elementwise kernels work through this many columns at a time.
inline constexpr int64_t kStrip = 512;

// Rows of adjacent elements, one for each token and stream. `data` is null for an absent operand.
struct Rows {
  std::byte* data = nullptr;
  plait_dtype dtype = PLAIT_FP32;
  int64_t token_stride = 0;
  int64_t stream_stride = 0;

  template <class T = float>
  [[nodiscard]] PLAIT_INLINE T* at(int64_t token, int64_t stream = 0) const {
    return reinterpret_cast<T*>(data) + token * token_stride + stream * stream_stride;
  }

  [[nodiscard]] PLAIT_INLINE Rows from(int64_t token) const {
    if (data == nullptr) return *this;
    return {data + token * token_stride * core::size_of(dtype), dtype, token_stride, stream_stride};
  }
};

struct MixJob {
  Rows x, pre, u;
  int64_t streams = 0;
  int64_t width = 0;
  const float* norm_weight = nullptr;
  float norm_eps = 0;
  bool bypass_cache = false;
};

struct PostJob {
  Rows y, x, post, comb, out;
  int64_t streams = 0;
  int64_t width = 0;
  bool bypass_cache = false;
  bool is_from_memory = false;  // the streams are too large to be in the cache
  Rows copy{};  // of `out`, which bypasses the cache. Only for four streams with a comb
};

struct PreJob {
  const PostJob* first = nullptr;  // the fused post, which writes mix.x
  MixJob mix;                      // where the caller wants no pre, mix.pre is absent
  Rows fn;                         // its rows take the place of tokens
  int64_t logits = 0;              // fn's row count
  const float* scale = nullptr;
  const float* base = nullptr;
  core::Variant variant{};
  Rows post, comb, saved;
  Rows delayed_pre;
};

// Tokens that go through a pre together. `x` and `sums` start at the first of them.
struct PreBlock {
  Range tokens;
  Rows x;
  float* sums;
};

// Going back, `u` is its gradient.
struct GatedMixJob {
  Rows x, logits, u, grad_x, grad_logits;
  int64_t streams = 0;
};

struct SinkhornJob {
  Rows logits, comb;
  int64_t streams = 0;
  core::Variant variant{};
};

struct BlendGradJob {
  Rows grad_out, y, x, post, comb;
  Rows grad_y, grad_x, grad_post, grad_comb;
  int64_t sources = 0;  // x's streams
  int64_t targets = 0;  // out's
  int64_t width = 0;
  bool bypass_cache = false;
};

// A backward pass through a pre gives each token the gradients of its inputs, and leaves terms
// that the parameters' gradients then sum in a fixed order.
struct PreGradJob {
  // The fused post. Its grad_out is the gradient that reaches the streams from elsewhere.
  const BlendGradJob* first = nullptr;
  PreJob forward;  // with fn as `pack_panels` leaves it
  Rows grad_u, grad_pre, grad_post, grad_comb;
  Rows grad_x, grad_delayed_pre;
  Rows fn_terms;    // [logits]: fn's gradient gains these times the streams
  Rows gate_terms;  // [logits], for base; and as a second stream, for scale
  Rows norm_terms;  // [width]
};

struct SinkhornGradJob {
  SinkhornJob forward;
  Rows grad_comb, grad_logits;
};

// total[r] += sum over tokens of factors[token][r] * values[token], for each stream of `values`.
struct OuterSumJob {
  Rows factors, values, total;  // total's rows take the place of tokens, and are padded to 32
  int64_t rows = 0;
  bool adds = false;  // or else the total starts from zero
};

// Sums over tokens take this many at a time, then add those sums in order. Like kChunk, it is part
// of the result's definition.
inline constexpr int64_t kTokenChunk = 48;

// Adjacent, aligned values from each rank. The result has their type, unless that is fp32.
struct SumJob {
  const std::byte* const* sources;
  int ranks;
  plait_dtype dtype;
  std::byte* to;
  plait_dtype to_dtype;
  // Null, unless the sources are sums of aligned runs of ranks. Then each run's first rank, divided
  // by its length.
  const int* places = nullptr;
};

// One row of elements, at any stride and alignment.
struct Strided {
  std::byte* data;
  plait_dtype dtype;
  int64_t stride;
};

}  // namespace plait::cpu
