// Turns finished sums into results: the bias, the gate, the residual, and one rounding.
#pragma once

#include "cpu/product_job.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

// SwiGLU, with DeepSeek-V4's limits. A NaN passes through them.
PLAIT_INLINE Vec gated(Vec value, Vec gate, float limit) {
  if (limit != 0) {
    const Vec most = splat(limit);
    gate = gate > most ? most : gate;
    value = value > most ? most : value < -most ? -most : value;
  }
  return gate * sigmoid(gate) * value;
}

// `sums` has kGroupColumns floats for each row of a group, and its groups are a stride apart.
template <class T, bool kIsPlain>
[[gnu::noinline]] void store_results(const Epilogue& epilogue, Range rows, Range columns,
                                     const float* sums, int64_t group_stride) {
  const float* const bias = epilogue.bias;
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += kGroupColumns) {
    T* const out = epilogue.out.at<T>(row);
    const float* group = sums;
    const auto finish = [&](int64_t column, int within, auto access) PLAIT_INLINE_LAMBDA {
      // Adding +0 turns -0 into +0, so that the sign does not depend on how many zeros padded K.
      Pair value = access.read(group + within) + Pair{};
      if (bias != nullptr) value = value + access.read(bias + column);
      if (!kIsPlain && epilogue.gate.data != nullptr) {
        const Pair gate = access.read(epilogue.gate.at<float>(row) + column);
        value = {gated(value.low, gate.low, epilogue.limit),
                 gated(value.high, gate.high, epilogue.limit)};
      }
      if (!kIsPlain && epilogue.residual.data != nullptr)
        value = value + access.read(epilogue.residual.at<T>(row) + column);
      access.write(out + column, value);
    };
    int64_t first = columns.begin;
    for (; first + kGroupColumns <= columns.end; first += kGroupColumns, group += group_stride) {
      PLAIT_UNROLL
      for (int k = 0; k < kGroupColumns; k += kPairLanes) finish(first + k, k, FullAccess{});
    }
    for_each_pair({first, columns.end}, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
      finish(column, column - first, access);
    });
  }
}

inline void finish_rows(const Epilogue& epilogue, Range rows, Range columns, const float* sums,
                        int64_t group_stride) {
  const bool is_plain = epilogue.gate.data == nullptr && epilogue.residual.data == nullptr;
  core::with_type(epilogue.out.dtype, [&]<class T>() {
    (is_plain ? store_results<T, true> : store_results<T, false>)(epilogue, rows, columns, sums,
                                                                  group_stride);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
