// The first half of a pre: fn times the streams, and their sum of squares, after any fused post.
//
// A chunk of fn stays in the second-level cache while groups of tokens pass it. The post writes a
// group's chunk just before the projection reads it back, so fusing changes where the streams are
// read from and nothing else.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/dot_tile.h"
#include "cpu/kernels/post.h"

namespace plait::cpu::PLAIT_ISA {

// A group's panel takes half of a 32 KiB first-level cache.
inline constexpr int64_t kGroupTokens = 2 * kTileTokens;

// Widens one row into a panel, and returns its squares, summed in each lane.
template <class T>
PLAIT_INLINE Vec fill_panel(const T* row, int64_t width, float* panel) {
  Pair recent = {};
  Pair older = {};  // two chains, taken in turns, hide the adder's latency
  const auto body = [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    const Pair values = access.read(row + column);
    Whole{}.write(panel + column, values);
    const Pair sum = fma(values, values, older);
    older = recent;
    recent = sum;
  };
  if (width == kChunk) {
    PLAIT_UNROLL
    for (int64_t column = 0; column < kChunk; column += kPairLanes) body(column, Whole{});
  } else {
    for_each_pair({0, width}, body);
  }
  return (recent.low + recent.high) + (older.low + older.high);
}

inline void project_group(const PreJob& job, Range group, Range columns, float* sums,
                          float* scratch, Lookahead& lookahead) {
  const Rows& x = job.mix.x;
  const int64_t stride = sums_per_chunk(job);
  float* const panel = scratch;
  Vec* const lanes = reinterpret_cast<Vec*>(panel + kGroupTokens * kPanelStride);
  for (int64_t k = 0; k < length(group) * stride; ++k) lanes[k] = Vec{};

  for (int64_t stream = 0; stream < job.mix.streams; ++stream) {
    core::with_type(x.dtype, [&]<class T>() {
      for (int64_t t = 0; t < length(group); ++t) {
        lanes[t * stride + job.logits] +=
            fill_panel(x.at<T>(group.begin + t, stream) + columns.begin, length(columns),
                       panel + t * kPanelStride);
      }
    });
    core::with_type(job.fn.dtype, [&]<class W>() {
      const W* const fn = job.fn.at<W>(0, stream) + columns.begin;
      add_dots(Dots<W>{panel, fn, job.fn.token_stride, length(columns), lanes, stride},
               length(group), job.logits, lookahead);
    });
  }

  for (int64_t t = 0; t < length(group); ++t) {
    for (int64_t row = 0; row <= job.logits; row += kLanes) {
      const Vec totals = sum_each(lanes + t * stride + row);
      std::memcpy(sums + t * chunks_of(job) * stride + row, &totals, sizeof totals);
    }
  }
}

inline void project(const PreJob& job, Range tokens, Range chunks, float* sums, float* scratch) {
  const int64_t streams = job.mix.streams;
  const int64_t groups = core::divide_up(length(tokens), kGroupTokens);
  const auto group_at = [&](int64_t visit) {
    return core::up_to(tokens.begin + visit % groups * kGroupTokens, kGroupTokens, tokens.end);
  };
  const auto columns_at = [&](int64_t visit) {
    return core::up_to(visit / groups * kChunk, kChunk, job.mix.width);
  };

  for (int64_t visit = chunks.begin * groups; visit < chunks.end * groups; ++visit) {
    Lookahead lookahead(scratch);
    if (const int64_t next = visit + 1; next < chunks.end * groups && length(tokens) > 1) {
      if (job.first != nullptr) {
        lookahead.add(job.first->y, group_at(next), 1, columns_at(next));
        lookahead.add(job.first->x, group_at(next), streams, columns_at(next));
      }
      lookahead.add(job.mix.x, group_at(next), streams, columns_at(next));
    }
    const Range group = group_at(visit);
    if (job.first != nullptr) post(*job.first, group, columns_at(visit), scratch);
    const int64_t slot = (group.begin - tokens.begin) * chunks_of(job) + visit / groups;
    project_group(job, group, columns_at(visit), sums + slot * sums_per_chunk(job), scratch,
                  lookahead);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
