// What the backward kernels are given.
#pragma once

#include "cuda/jobs.h"
#include "lanes/sinkhorn_tape.h"

namespace plait::cuda {

// The gradient that reaches stream i of a token is
//   grad_out[i] + pre[i] * grad_mix + shrink * x[i] + sum over r of factors[r] * fn[r, i],
// and fn's gradient is the sum over tokens of factors times x.
struct TokenTerms {
  float* data = nullptr;
  int logits = 0;
  int streams = 0;

  [[nodiscard]] PLAIT_INLINE int stride() const { return logits + streams + 1; }
  [[nodiscard]] PLAIT_INLINE float* factors(int64_t token) const { return data + token * stride(); }
  [[nodiscard]] PLAIT_INLINE float* pre(int64_t token) const { return factors(token) + logits; }
  [[nodiscard]] PLAIT_INLINE float& shrink(int64_t token) const { return pre(token)[streams]; }
};

// Takes u's gradient back through the norm.
struct NormGradJob {
  Extent extent;
  Rows x, grad_u;
  Gates gates;
  Numbers saved;
  Norm norm;
  Rows grad_mix, weight_terms;  // fp32. The second sums to the weight's gradient
};

struct GatesGradJob {
  Extent extent;
  Gates gates;
  Numbers saved, grad_pre, grad_post, grad_comb;
  Numbers mix_dots;  // the mix's part of pre's gradient
  TokenTerms terms;
  float* parameter_terms = nullptr;  // [token][logits + 3]: for base, and then for scale
  float* workspace = nullptr;
};

struct SinkhornGradJob {
  SinkhornJob forward;
  Numbers grad_comb, grad_logits;
  float* workspace = nullptr;
};

// Forms the streams' gradient, from `terms` where there are any, and takes it back through `post`
// where that has an x. Otherwise the gradient itself goes to grad_x.
struct StreamsGradJob {
  Extent extent;
  Rows grad_out;
  TokenTerms terms;
  Rows x, grad_mix, fn;
  PostJob post;
  Rows grad_y, grad_x;
  float* dots = nullptr;  // [token][chunk][PostWeights]: these sum to post's and comb's gradients
  int block_sets = 1;
};

// Tokens are cut into slices, and each slice has sums of its own.
struct FnGradJob {
  Extent extent;
  Rows x;
  TokenTerms terms;
  int64_t slices = 0;
  int64_t slice_tokens = 0;
  float* sums = nullptr;  // [slice][row][stream][width]
};

}  // namespace plait::cuda
