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

// Widens one row into a panel, and returns its squares, summed in each lane.
template <class T>
PLAIT_INLINE Vec fill_panel(const T* row, int64_t width, float* panel) {
  Pair recent = {};
  Pair older = {};  // two chains, taken in turns, hide the adder's latency
  const auto body = [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    const Pair values = access.read(row + column);
    FullAccess{}.write(panel + column, values);
    const Pair sum = fma(values, values, older);
    older = recent;
    recent = sum;
  };
  if (width == kChunk) {
    PLAIT_UNROLL
    for (int64_t column = 0; column < kChunk; column += kPairLanes) body(column, FullAccess{});
  } else {
    for_each_pair({0, width}, body);
  }
  return (recent.low + recent.high) + (older.low + older.high);
}

// The panel's rows are slots: one chunk of several tokens, or several chunks of one token.
struct Slots {
  [[nodiscard]] int64_t count() const { return length(tokens) * length(chunks); }
  [[nodiscard]] int64_t token(int64_t slot) const {
    return tokens.begin + (length(tokens) > 1 ? slot : 0);
  }
  [[nodiscard]] Range columns(int64_t slot) const {
    return core::up_to((chunks.begin + (length(tokens) > 1 ? 0 : slot)) * kChunk, kChunk, width);
  }

  Range tokens, chunks;
  int64_t width;
};

// `sums` starts at the first slot's.
inline void project_slots(const PreJob& job, const Slots& slots, float* sums, float* workspace,
                          RowPrefetcher& prefetcher) {
  const Rows& x = job.mix.x;
  const int64_t stride = sums_per_chunk(job);
  float* const panel = workspace;
  Vec* const lanes = reinterpret_cast<Vec*>(panel + kGroupTokens * kPanelStride);
  for (int64_t k = 0; k < slots.count() * stride; ++k) lanes[k] = Vec{};

  for (int64_t stream = 0; stream < job.mix.streams; ++stream) {
    core::with_type(x.dtype, [&]<class T>() {
      for (int64_t slot = 0; slot < slots.count(); ++slot) {
        const Range columns = slots.columns(slot);
        lanes[slot * stride + job.logits] +=
            fill_panel(x.at<T>(slots.token(slot), stream) + columns.begin, length(columns),
                       panel + slot * kPanelStride);
      }
    });
    core::with_type(job.fn.dtype, [&]<class W>() {
      // One token uses each weight once, so what counts is reading a few rows of fn in long runs.
      const int64_t band = length(slots.chunks) > 1 ? kLoneTokenRows : job.logits;
      for (int64_t row = 0; row < job.logits; row += band) {
        for (int64_t slot = 0; slot < length(slots.chunks); ++slot) {
          const Range columns = slots.columns(slot);
          add_dots(
              Dots<W>{panel + slot * kPanelStride, job.fn.at<W>(row, stream) + columns.begin,
                      job.fn.token_stride, length(columns), lanes + slot * stride + row, stride},
              length(slots.tokens), core::min(band, job.logits - row), prefetcher);
        }
      }
    });
  }

  const int64_t slot_stride = length(slots.tokens) > 1 ? chunks_of(job) * stride : stride;
  for (int64_t slot = 0; slot < slots.count(); ++slot) {
    for (int64_t row = 0; row <= job.logits; row += kLanes) {
      store_one(sums + slot * slot_stride + row, sum_each(lanes + slot * stride + row));
    }
  }
}

inline void project_token(const PreJob& job, Range token, Range chunks, float* sums,
                          float* workspace) {
  RowPrefetcher idle(workspace);
  for (int64_t first = chunks.begin; first < chunks.end; first += kGroupTokens) {
    const Slots slots = {token, core::up_to(first, kGroupTokens, chunks.end), job.mix.width};
    if (job.first != nullptr)
      post(*job.first, token, {slots.columns(0).begin, slots.columns(slots.count() - 1).end},
           workspace);
    project_slots(job, slots, sums + first * sums_per_chunk(job), workspace, idle);
  }
}

inline void project(const PreJob& job, Range tokens, Range chunks, float* sums, float* workspace) {
  if (length(tokens) == 1) return project_token(job, tokens, chunks, sums, workspace);
  const int64_t streams = job.mix.streams;
  const int64_t groups = core::divide_up(length(tokens), kGroupTokens);
  const auto group_at = [&](int64_t visit) {
    return core::up_to(tokens.begin + visit % groups * kGroupTokens, kGroupTokens, tokens.end);
  };
  const auto columns_at = [&](int64_t visit) {
    return core::up_to(visit / groups * kChunk, kChunk, job.mix.width);
  };

  for (int64_t visit = chunks.begin * groups; visit < chunks.end * groups; ++visit) {
    RowPrefetcher prefetcher(workspace);
    if (const int64_t next = visit + 1; next < chunks.end * groups) {
      if (job.first != nullptr) {
        prefetcher.add(job.first->y, group_at(next), 1, columns_at(next));
        prefetcher.add(job.first->x, group_at(next), streams, columns_at(next));
      }
      prefetcher.add(job.mix.x, group_at(next), streams, columns_at(next));
    }
    const Range group = group_at(visit);
    if (job.first != nullptr) post(*job.first, group, columns_at(visit), workspace);
    const int64_t slot = (group.begin - tokens.begin) * chunks_of(job) + visit / groups;
    project_slots(job, {group, {visit / groups, visit / groups + 1}, job.mix.width},
                  sums + slot * sums_per_chunk(job), workspace, prefetcher);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
