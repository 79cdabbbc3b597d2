// The scores by which DeepSeek's indexer picks keys. A vector's lanes are keys, as in attention.
#pragma once

#include "cpu/kernels/attention.h"

namespace plait::cpu::PLAIT_ISA {

template <class T>
void score_keys_of_type(const IndexJob& job, int64_t keys, float* scores, float* workspace) {
  const Matrix products = {workspace, kPairLanes};
  auto* const panel = reinterpret_cast<Pair*>(products.at(kAttentionRows));
  for (int64_t first = 0; first < keys; first += kPairLanes) {
    for (int half = 0; half < 2; ++half) {
      for_each_value_across<T>(
          [&](int lane) PLAIT_INLINE_LAMBDA {
            return job.keys[core::min(first + half * kLanes + lane, keys - 1)];
          },
          job.width,
          [to = reinterpret_cast<Vec*>(panel) + half](int64_t d, Vec values)
              PLAIT_INLINE_LAMBDA { to[2 * d] = values; });
    }
    Pair total = {};
    for (int64_t head = 0; head < job.heads; head += kAttentionRows) {
      const int64_t rows = core::min(job.heads - head, kAttentionRows);
      const Matrix queries = {const_cast<float*>(job.queries) + head * job.width, job.width};
      add_weighted(queries, rows, {0, job.width}, PanelReader{panel, 0}, products);
      for (int64_t row = 0; row < rows; ++row) {
        const Pair product = FullAccess{}.read(products.at(row));
        total = fma(splat(job.weights[head + row]),
                    Pair{maximum(product.low, Vec{}), maximum(product.high, Vec{})}, total);
      }
    }
    FullAccess{}.write(scores + first, total + Pair{});
  }
}

inline void score_keys(const IndexJob& job, int64_t keys, float* scores, float* workspace) {
  core::with_type(job.dtype,
                  [&]<class T>() { score_keys_of_type<T>(job, keys, scores, workspace); });
}

}  // namespace plait::cpu::PLAIT_ISA
