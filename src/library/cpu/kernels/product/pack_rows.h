// Packs a band of x's rows as [run][row][word], with zeros beyond K. A tile then finds every factor
// at a fixed offset, whichever rows it takes.
#pragma once

#include "cpu/kernels/product/formats.h"
#include "cpu/kernels/transpose.h"

namespace plait::cpu::PLAIT_ISA {

// Values of type T become Elements: fp32, or bf16 as they were.
template <class T, class Element>
[[gnu::noinline]] void pack_rows(const ProductJob& job, Range rows, Range runs, Element* to) {
  const int64_t run_stride = length(rows) * kRun;
  const int64_t first = runs.begin * kRun;
  const int64_t depth = core::min(runs.end * kRun, job.weight.depth) - first;
  const auto clear_from = [&](int64_t k) {
    for (int64_t r = 0; r < length(rows) && k < length(runs) * kRun; ++r) {
      Element* const run = to + k / kRun * run_stride + r * kRun;
      std::memset(run + k % kRun, 0, (kRun - k % kRun) * sizeof(Element));
    }
  };
  if (job.x_depth_stride != 0) {
    const T* const from = job.x.at<T>(rows.begin) + first * job.x_depth_stride;
    for (int64_t k = 0; k < depth; k += kLanes) {
      Element* const place = to + k / kRun * run_stride + k % kRun;
      for_each_value_across<T>(
          [&](int lane) PLAIT_INLINE_LAMBDA {
            return from + core::min(k + lane, depth - 1) * job.x_depth_stride;
          },
          length(rows),
          [&](int64_t r, Vec values) PLAIT_INLINE_LAMBDA {
            if (r < length(rows)) store_one(place + r * kRun, values);
          });
    }
    return clear_from(depth);
  }
  const auto copy = [](auto access, const T* from, Element* place) PLAIT_INLINE_LAMBDA {
    if constexpr (std::is_same_v<T, Element> && std::is_same_v<decltype(access), FullAccess<>>) {
      PLAIT_UNROLL
      for (size_t at = 0; at < kPairLanes; at += sizeof(Vec) / sizeof(T))
        std::memcpy(place + at, from + at, sizeof(Vec));
    } else {
      FullAccess{}.write(place, access.read(from));
    }
  };
  for (int64_t r = 0; r < length(rows); ++r) {
    const T* from = job.x.at<T>(rows.begin + r) + first;
    Element* run = to + r * kRun;
    for (int64_t left = depth / kRun; left > 0; --left, from += kRun, run += run_stride) {
      PLAIT_UNROLL
      for (int k = 0; k < kRun; k += kPairLanes) copy(FullAccess{}, from + k, run + k);
    }
    if (depth == length(runs) * kRun) continue;
    PLAIT_UNROLL
    for (int k = 0; k < kRun; k += kPairLanes) {
      const int64_t count = depth % kRun - k;
      if (count >= kPairLanes) {
        copy(FullAccess{}, from + k, run + k);
      } else if (count > 0) {
        copy(TailAccess{count}, from + k, run + k);
      } else {
        FullAccess{}.write(run + k, Pair{});
      }
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
