// Checked operator calls, and the table through which the ops layer hands them to a back end. The
// leading axes of every per-token view are the tokens. A view that does not apply is left out.
#pragma once

#include <cstdint>
#include <memory>

#include "core/view.h"

namespace plait::core {

struct Variant {
  plait_comb comb;
  plait_head head;
  int64_t iterations;
  float eps;
  float rms_eps;
  float post_gain;
  float post_eps;
  float pre_eps;
  bool is_rms_eps_outside;
  float comb_limit;  // infinite where there is none
};

// Which of pre, post and comb a row of fn belongs to.
PLAIT_INLINE int64_t part_of(int64_t row, int64_t n) { return row < n ? 0 : row < 2 * n ? 1 : 2; }

struct Norm {
  View weight;
  float eps = 0;
};

// u = sum over i of pre[i] * x[i], then the norm. Without pre, the streams' mean.
struct MixCall {
  View x, pre, u;
  Norm norm;
};

// out[j] = post[j] * y + sum over i of comb[i, j] * x[i]. Either term may be absent; x without
// comb means the identity.
struct PostCall {
  View y, x, post, comb, out;
};

// The weights of x, and its mix. Whichever results are present are computed.
struct PreCall {
  View x, fn, scale, base;
  Variant variant{};
  Norm norm;
  View pre, post, comb, u;
  View delayed_pre;  // if present, the mix takes this in place of its own
  View saved;        // for the backward pass: m, and then the inverse RMS
};

struct SinkhornCall {
  View logits, comb;
  Variant variant{};
};

// The backward pass of every linear step, each of which is a case of
//   out[j] = post[j] * y + sum over i of comb[i, j] * x[i],
// with x without comb meaning the identity. A mix has one j. Any gradient may be unwanted.
struct BlendGradCall {
  View grad_out, y, x, post, comb;
  View grad_y, grad_x, grad_post, grad_comb;
  bool is_static = false;  // grad_post and grad_comb have no token axes: they sum over them
};

// An incoming gradient that is absent is zero. A mean head has no fn.
struct PreGradCall {
  PreCall forward;  // its inputs, and `saved`
  View grad_u, grad_pre, grad_post, grad_comb;
  View grad_x, grad_fn, grad_scale, grad_base, grad_norm_weight, grad_delayed_pre;
};

struct SinkhornGradCall {
  View grad_comb, logits, grad_logits;
  Variant variant{};
};

// The norm of x's last axis. Its weight may be absent.
struct NormCall {
  View x;
  Norm norm;
  View out;
};

struct NormGradCall {
  NormCall forward;  // its inputs
  View grad_out, grad_x, grad_weight;
};

// out = a * b + bias. The leading axes of a [..., K] and out [..., N] are the rows.
struct MatmulCall {
  View a, b, bias, out;
  int64_t whole_columns = 0;  // where b is part of a wider matrix, whose bits are wanted, its N
  // Equal slices of K, which the CPU sums apart, and adds as it would ranks. For more than one, out
  // is fp32 and there is no bias.
  int64_t slices = 1;
};
inline constexpr int64_t kMostSlices = 64;

enum class WeightFormat : uint8_t { kFp32, kFp16, kBf16, kFp8, kFp4 };

PLAIT_INLINE constexpr WeightFormat format_of(plait_dtype dtype) {
  return dtype <= PLAIT_FP8_E4M3 ? static_cast<WeightFormat>(index_of(dtype)) : WeightFormat::kFp4;
}

PLAIT_INLINE constexpr plait_dtype dtype_of(WeightFormat format) {
  return format == WeightFormat::kFp4
             ? PLAIT_UINT8
             : static_cast<plait_dtype>(PLAIT_FP32 + static_cast<int>(format));
}

PLAIT_INLINE constexpr int bits_of(WeightFormat format) {
  using enum WeightFormat;
  return format == kFp32 ? 32 : format == kFp8 ? 8 : format == kFp4 ? 4 : 16;
}

// A block of a quantised weight is made of whole runs of this many columns.
inline constexpr int64_t kRun = 32;

// A matrix [N, K] for each expert, as it is stored.
struct Weight {
  View codes;   // [E, N, K], or [E, N, K / 2] bytes
  View scales;  // [E, blocks down, blocks across], unless the codes are values
  WeightFormat format{};
  int64_t depth = 0;  // K
  int64_t block_rows = INT32_MAX, block_columns = INT32_MAX;
  // Where it lies in a larger matrix, of which it has the scales that it touches.
  int64_t first_column = 0, whole_depth = 0;
  // Unless this is null, the views have no data, and the CPU's packed matrices are here.
  const std::byte* packed = nullptr;
};

// out = x * weight^T + bias [E, N]. Without `experts` there is one, which has every row.
struct LinearCall {
  View x;
  Weight weight;
  View experts, bias, out;
  int64_t first_row = 0;  // of the weight, where a collective asks for a tile of the result
};

struct LinearGradCall {
  LinearCall forward;
  View grad_out, grad_x, grad_weight, grad_bias;
};

// Arrays are [B, heads, positions, width]. The last query stands at the last key.
struct AttentionCall {
  View q, k, v, mask, sinks, out;
  bool is_causal = false;
  int64_t window = 0;  // none
  float scale = 1;
};

// u = the mean over the streams of sigmoid(logits) * x.
struct GatedMixCall {
  View x, logits, u;
};

struct GatedMixGradCall {
  View grad_u, x, logits, grad_x, grad_logits;
};

struct ActivationCall {
  View x, out;
  plait_activation_function function;
};

enum class Pattern : uint8_t { kAllReduce, kReduceScatter, kAllGather };

// With b, the matmul of x and b is fused in. Shares are of x's first axis.
struct CollectiveCall {
  const char* name;
  Pattern pattern;
  View x, b, bias, out;
  View gathered;            // all ranks' x, if that is wanted beside the product
  int64_t total_rows = -1;  // for a gather of uneven shares
  int64_t own_slices = 1;   // of K, which a reduction adds up as it does ranks
  Weight weight{};          // if it has codes, the product is `linear`, and b is only a shape
  // Unless null, it writes some columns of this rank's product, for all the rows, and x and b are
  // only shapes. The plan's tiles must then have all the rows.
  void (*multiply)(const void* state, Range columns, float* to) = nullptr;
  const void* state = nullptr;
};

// A copy of a weight matrix in the layout that a back end's kernels read fastest.
struct Prepared {
  std::shared_ptr<void> memory;
  View view;
};

struct Context;

// An entry is null where the back end lacks the operator.
struct Backend {
  template <class... Calls>
  using Entry = void (*)(Calls... calls, const Context& context);

  Entry<const MixCall&> mix = nullptr;
  Entry<const PostCall&> post = nullptr;
  // The post, unless it is null, is fused in front. Its out is the pre's x.
  Entry<const PostCall*, const PreCall&> pre = nullptr;
  Entry<const SinkhornCall&> sinkhorn = nullptr;
  Entry<const BlendGradCall&> blend_backward = nullptr;
  // The gradients of the fused post, unless that is null, take the place of the pre's grad_x.
  Entry<const BlendGradCall*, const PreGradCall&> pre_backward = nullptr;
  Entry<const SinkhornGradCall&> sinkhorn_backward = nullptr;
  Entry<const MatmulCall&> matmul = nullptr;
  Prepared (*prepare)(const View& weights, const Context& context) = nullptr;
  Entry<const NormCall&> rms_norm = nullptr;
  Entry<const NormGradCall&> rms_norm_backward = nullptr;
  Entry<const LinearCall&> linear = nullptr;
  Entry<const LinearGradCall&> linear_backward = nullptr;
  Entry<const AttentionCall&> attention = nullptr;
  Entry<const ActivationCall&> activation = nullptr;
  // Like pre and pre_backward, for a call that has a delayed_pre.
  Entry<const PostCall*, const PreCall&> delayed_pre = nullptr;
  Entry<const BlendGradCall*, const PreGradCall&> delayed_pre_backward = nullptr;
  // The weight is [n, D], and the gain 1 more than that.
  Entry<const NormCall&> stream_norm = nullptr;
  Entry<const NormGradCall&> stream_norm_backward = nullptr;
  Entry<const GatedMixCall&> gated_mix = nullptr;
  Entry<const GatedMixGradCall&> gated_mix_backward = nullptr;
};

}  // namespace plait::core
