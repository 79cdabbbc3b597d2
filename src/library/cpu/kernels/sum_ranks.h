// Adds up the ranks' values: neighbours first, then neighbouring pairs, and so on.
#pragma once

#include "cpu/jobs.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// As in counting in binary, each trailing 1 of a rank's number closes one subtree.
PLAIT_INLINE Pair sum_tree(int ranks, const int* places, const auto& value_of) {
  if (ranks == 2) return value_of(0) + value_of(1);
  if (ranks == 4 && places == nullptr)
    return (value_of(0) + value_of(1)) + (value_of(2) + value_of(3));
  Pair open[16];
  int depth = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    Pair sum = value_of(rank);
    for (int bits = places == nullptr ? rank : places[rank]; bits % 2 == 1; bits /= 2)
      sum = open[--depth] + sum;
    open[depth++] = sum;
  }
  Pair total = open[--depth];
  while (depth > 0) total = open[--depth] + total;
  return total;
}

template <class From, class To>
void sum_ranks_as(const SumJob& job, Range values, const float* bias) {
  To* const to = reinterpret_cast<To*>(job.to);
  const auto* const* const sources = reinterpret_cast<const From* const*>(job.sources);
  const int ranks = job.ranks;
  const int* const places = job.places;
  for_each_pair<AnyOrder<false, From, To>>(values, [=](int64_t k, auto access) PLAIT_INLINE_LAMBDA {
    Pair sum = sum_tree(ranks, places, [=](int rank) PLAIT_INLINE_LAMBDA {
      return access.read(sources[rank] + k);
    });
    if constexpr (std::is_same_v<From, float>) {
      if (bias != nullptr) sum = sum + access.read(bias + (k - values.begin));
    }
    access.write(to + k, sum);
  });
}

inline void sum_ranks(const SumJob& job, Range values, const float* bias) {
  core::with_type(job.dtype == PLAIT_FP32 ? job.to_dtype : job.dtype, [&]<class T>() {
    if (job.dtype == PLAIT_FP32) return sum_ranks_as<float, T>(job, values, bias);
    job.to_dtype == PLAIT_FP32 ? sum_ranks_as<T, float>(job, values, nullptr)
                               : sum_ranks_as<T, T>(job, values, nullptr);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
