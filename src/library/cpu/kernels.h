// The kernels of one instruction-set level. Kernels never allocate, throw or start threads.
#pragma once

#include <cstdint>

#include "cpu/attention_job.h"
#include "cpu/jobs.h"
#include "cpu/product_job.h"

namespace plait::cpu {

// The projection leaves, for each token and chunk, the products with fn's rows and then the sum of
// squares, padded to whole vectors.
PLAIT_INLINE constexpr int64_t sums_per_chunk(const PreJob& job) {
  return core::round_up(job.logits + 1, 16);
}
PLAIT_INLINE constexpr int64_t chunks_of(const PreJob& job) {
  return core::divide_up(job.mix.width, kChunk);
}

struct Softmax {
  float largest;
  double total;  // of the terms. It is exact, and so has no order
};

// Going back, `out` is x's gradient, and `terms` are each token's part of the weight's.
struct NormJob {
  Rows x, out, grad_out, terms;
  int64_t width = 0;
  const float* weight = nullptr;
  float eps = 0;
};

struct Kernels {
  // The projection is fastest on multiples of this many tokens.
  int64_t group_tokens;
  // A vector fills a cache line, so the post can write several streams past the cache at once.
  bool stores_whole_lines;
  // What a worker must bring as `workspace` to the kernels below.
  int64_t (*workspace_floats)(int64_t streams, int64_t logits);

  // With a norm, `columns` must be the whole width.
  void (*mix)(const MixJob& job, Range tokens, Range columns);
  void (*post)(const PostJob& job, Range tokens, Range columns, float* workspace);
  void (*sinkhorn)(const SinkhornJob& job, Range tokens, float* workspace);

  // A pre has two halves: the projection, by chunks and by rows of fn; then the weights and the
  // mix, which need all of those.
  void (*project)(const PreJob& job, const PreBlock& block, Range chunks, Range rows,
                  float* workspace);
  // The weights are stored with the first columns. With a norm, `columns` must be the whole width.
  void (*finish)(const PreJob& job, const PreBlock& block, Range columns, float* workspace);

  // The backward passes, each with the workspace that it needs.
  void (*blend_backward)(const BlendGradJob& job, Range tokens, Range columns, float* workspace);
  int64_t (*blend_backward_floats)(const BlendGradJob& job);
  void (*sinkhorn_backward)(const SinkhornGradJob& job, Range tokens, float* workspace);
  int64_t (*sinkhorn_backward_floats)(int64_t streams, int64_t iterations);
  // Takes at most `backward_tokens` at a time.
  void (*pre_backward)(const PreGradJob& job, Range tokens, float* workspace);
  int64_t (*pre_backward_floats)(const PreGradJob& job);
  int64_t backward_tokens;

  // Lays `rows` rows of one stream out for the backward kernels, as fp32. `panels` is where the
  // first of `columns` goes, and takes `panel_floats(rows, columns)`.
  void (*pack_panels)(const Rows& from, Range rows, int64_t stream, Range columns, float* panels);
  int64_t (*panel_floats)(int64_t rows, int64_t columns);
  // `workspace` takes a panel of kTokenChunk rows. Factors must be readable 16 floats past their
  // end.
  void (*outer_sum)(const OuterSumJob& job, int64_t tokens, int64_t stream, Range columns,
                    float* workspace);

  void (*rms_norm)(const NormJob& job, Range tokens);
  // `workspace` takes a row.
  void (*rms_norm_backward)(const NormJob& job, Range tokens, float* workspace);
  // Adds the first `tokens` rows of terms to `total`.
  void (*add_terms)(const Rows& terms, int64_t tokens, Range columns, float* total);

  void (*attend)(const AttentionJob& job, const QueryBlock& block, float* shared, float* own);
  // One of `shares` parts of a stage. Returns false if `attend` must do the block again.
  bool (*attend_in_stages)(const AttentionJob& job, const QueryBlock& block, AttentionStage stage,
                           int64_t share, int64_t shares, float* shared, float* own);
  int64_t (*attention_shared_floats)(const AttentionJob& job, int64_t rows);
  int64_t (*attention_own_floats)(const AttentionJob& job, int64_t rows);
  // `scores` is padded to 32, and `workspace` takes 32 floats for each of width + 64.
  void (*score_keys)(const IndexJob& job, int64_t keys, float* scores, float* workspace);
  // Writes e^(scale * (logit - the largest)) to `terms`, which is padded to 32.
  Softmax (*exponentiate)(const float* logits, int64_t count, float scale, float* terms);
  // sums += weight * row
  void (*add_scaled)(const float* row, float weight, float* sums, int64_t count);
  void (*activate)(const Rows& x, const Rows& out, plait_activation_function function, Range tokens,
                   Range columns);

  void (*gated_mix)(const GatedMixJob& job, Range tokens, Range columns);
  void (*gated_mix_backward)(const GatedMixJob& job, Range tokens, Range columns);

  // `bias`, unless null, starts at the first of `values`.
  void (*sum_ranks)(const SumJob& job, Range values, const float* bias);

  void (*copy_bytes)(const std::byte* from, std::byte* to, int64_t count);
  void (*copy_row)(Strided from, Strided to, int64_t count);

  // Probes of the machine's limits. Counts are multiples of 1024, and buffers are aligned.
  float (*probe_read)(const float* data, int64_t count, int64_t ways);
  // Without `from`, it only writes.
  void (*probe_copy)(const float* from, float* to, int64_t count, int64_t ways, bool bypass_cache);
  float (*probe_arithmetic)(int64_t multiply_adds);
};

// kernels/table.cpp and kernels/products.cpp, compiled once for each level that the target has.
namespace portable {
extern const Kernels kKernels;
extern const ProductKernels kProducts;
}  // namespace portable
namespace avx2 {
extern const Kernels kKernels;
extern const ProductKernels kProducts;
extern const BFloat16Product kBFloat16Product;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
extern const ProductKernels kProducts;
}  // namespace avx512
namespace neon {
extern const Kernels kKernels;
extern const ProductKernels kProducts;
}  // namespace neon

// kernels/products.cpp alone, for the extensions of AVX-512. Byte permutes decode FP8 faster.
namespace avx512_vbmi {
extern const ProductKernels kProducts;
}
namespace avx512_bf16 {
extern const BFloat16Product kBFloat16Product;
}
namespace amx {
extern const BFloat16Product kBFloat16Product;
}

}  // namespace plait::cpu
