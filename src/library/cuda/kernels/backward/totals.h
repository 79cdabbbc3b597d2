// The kernels behind totals.h.
#pragma once

#include "cuda/device/pack.h"
#include "cuda/device/threads.h"
#include "cuda/totals.h"

namespace plait::cuda {

// One thread adds this many terms. More take further rounds.
inline constexpr int kFanIn = 64;

struct TotalJob {
  Terms terms;
  int64_t batches;  // of kFanIn terms, in each group
  Numbers to;       // [group * batches + batch, i, j]
};

template <class T>
__global__ void total_kernel(const __grid_constant__ TotalJob job) {
  const Terms& terms = job.terms;
  const int64_t entries = terms.rows * terms.columns;
  for_each_item(terms.groups * job.batches * entries, [&](int64_t item) {
    const int64_t result = item / entries;
    const int64_t i = item % entries / terms.columns;
    const int64_t j = item % entries % terms.columns;
    const int64_t first = result % job.batches * kFanIn;
    const float* const from = terms.data + result / job.batches * terms.group_stride +
                              first * terms.term_stride + i * terms.row_stride + j;
    const int count = static_cast<int>(core::min(kFanIn, terms.terms - first));
    float total = 0;
    for (int k = 0; k < count; ++k) total += from[k * terms.term_stride];
    *job.to.at<T>(result, i, j) = narrow<T>(total);
  });
}

// Packs are numbered through all tokens. A group is those that one result sums, cut into segments.
struct DotsJob {
  Dots dots;
  int64_t groups, group_packs, segments, segment_packs;
  float* sums;  // [group][segment][b][a]

  [[nodiscard]] PLAIT_INLINE int64_t warps_per_segment() const {
    return dots.b_streams * core::divide_up(dots.extent.streams, kGroupStreams);
  }
};

// A warp takes one segment of one b and four a.
template <class T>
__global__ void __launch_bounds__(kThreads) dots_kernel(const __grid_constant__ DotsJob job) {
  constexpr int kCount = kColumnsOf<T>;
  const Dots& dots = job.dots;
  const int64_t n = dots.extent.streams;
  const int64_t packs = dots.extent.width / kCount;
  for_each_item(job.groups * job.segments * job.warps_per_segment() * kWarp, [&](int64_t item) {
    const int64_t segment = item / kWarp / job.warps_per_segment();
    const int64_t role = item / kWarp % job.warps_per_segment();
    const int64_t b = role % dots.b_streams;
    const int64_t first_a = role / dots.b_streams * kGroupStreams;
    const int64_t start = segment / job.segments * job.group_packs;
    const core::Range range =
        core::up_to(segment % job.segments * job.segment_packs, job.segment_packs, job.group_packs);
    float sums[kGroupStreams] = {};
    for (int64_t pack = start + range.begin + lane_index(); pack < start + range.end;
         pack += kWarp) {
      const int64_t token = pack / packs;
      const int64_t column = (pack - token * packs) * kCount;
      Pack<T, kCount> a[kGroupStreams] = {};
      PLAIT_UNROLL
      for (int k = 0; k < kGroupStreams; ++k) {
        if (first_a + k < n) a[k] = load<kCount>(dots.a_rows.at<T>(token, first_a + k, column));
      }
      const Floats<kCount> values = read<kCount>(dots.b_rows, token, b, column);
      PLAIT_UNROLL
      for (int k = 0; k < kGroupStreams; ++k) accumulate(sums[k], widen(a[k]), values);
    }
    PLAIT_UNROLL
    for (int k = 0; k < kGroupStreams; ++k) {
      const float total = sum_lanes(sums[k]);
      if (lane_index() == 0 && first_a + k < n) {
        job.sums[(segment * dots.b_streams + b) * n + first_a + k] = total;
      }
    }
  });
}

}  // namespace plait::cuda
