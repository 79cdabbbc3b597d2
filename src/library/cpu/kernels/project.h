// The first half of a pre: fn times the streams, and their sum of squares.
//
// A chunk of fn stays in the second-level cache while groups of tokens pass it.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/dot_tile.h"

namespace plait::cpu::PLAIT_ISA {

// Widens one row into a panel, and returns its squares, summed in each lane.
template <class T>
PLAIT_INLINE LaneSums fill_panel(const T* row, int64_t width, float* panel) {
  LaneDot squares;
  const auto body = [&](int index, int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    const Pair values = access.read(row + column);
    FullAccess{}.write(panel + column, values);
    squares.add(index, values, values);
  };
  // A constant width lets the compiler unroll the loop.
  width == kChunk ? for_each_indexed_pair({0, kChunk}, body)
                  : for_each_indexed_pair({0, width}, body);
  return squares.lanes();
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
inline void project_slots(const PreJob& job, const Rows& x, const Slots& slots, Range rows,
                          float* sums, float* workspace, RowPrefetcher& prefetcher) {
  const int64_t stride = core::round_up(length(rows) + 1, kLanes);
  float* const panel = workspace;
  auto* const lanes = reinterpret_cast<LaneSums*>(panel + kGroupTokens * kPanelStride);
  for (int64_t k = 0; k < slots.count() * stride; ++k) lanes[k] = {};

  for (int64_t stream = 0; stream < job.mix.streams; ++stream) {
    core::with_type(x.dtype, [&]<class T>() {
      for (int64_t slot = 0; slot < slots.count(); ++slot) {
        const Range columns = slots.columns(slot);
        lanes[slot * stride + length(rows)] +=
            fill_panel(x.at<T>(slots.token(slot), stream) + columns.begin, length(columns),
                       panel + slot * kPanelStride);
      }
    });
    core::with_type(job.fn.dtype, [&]<class W>() {
      // One token uses each weight once, so what counts is reading a few rows of fn in long runs.
      const int64_t band = length(slots.chunks) > 1 ? kLoneTokenRows : length(rows);
      for (int64_t row = 0; row < length(rows); row += band) {
        for (int64_t slot = 0; slot < length(slots.chunks); ++slot) {
          const Range columns = slots.columns(slot);
          add_dots(
              Dots<W>{panel + slot * kPanelStride,
                      job.fn.at<W>(rows.begin + row, stream) + columns.begin, job.fn.token_stride,
                      length(columns), lanes + slot * stride + row, stride},
              length(slots.tokens), core::min(band, length(rows) - row), prefetcher);
        }
      }
    });
  }

  // The sum of squares follows the last row, and so goes with it.
  const int64_t count = length(rows) + (rows.end == job.logits ? 1 : 0);
  const int64_t slot_stride = (length(slots.tokens) > 1 ? chunks_of(job) : 1) * sums_per_chunk(job);
  for (int64_t slot = 0; slot < slots.count(); ++slot) {
    for (int64_t row = 0; row < count; row += kLanes) {
      float* const to = sums + slot * slot_stride + rows.begin + row;
      const Vec totals = sum_each(lanes + slot * stride + row);
      if (length(rows) == job.logits) {
        store_one(to, totals);
      } else {  // other threads write the neighbours
        std::memcpy(to, &totals, core::min(count - row, kLanes) * sizeof(float));
      }
    }
  }
}

inline void project(const PreJob& job, const PreBlock& block, Range chunks, Range rows,
                    float* workspace) {
  const int64_t tokens = length(block.tokens);
  if (tokens == 1) {
    RowPrefetcher idle(workspace);
    for (int64_t first = chunks.begin; first < chunks.end; first += kGroupTokens) {
      project_slots(job, block.x,
                    {{0, 1}, core::up_to(first, kGroupTokens, chunks.end), job.mix.width}, rows,
                    block.sums + first * sums_per_chunk(job), workspace, idle);
    }
    return;
  }
  const int64_t groups = core::divide_up(tokens, kGroupTokens);
  const auto slots_at = [&](int64_t visit) {
    return Slots{core::up_to(visit % groups * kGroupTokens, kGroupTokens, tokens),
                 {visit / groups, visit / groups + 1},
                 job.mix.width};
  };
  for (int64_t visit = chunks.begin * groups; visit < chunks.end * groups; ++visit) {
    RowPrefetcher prefetcher(workspace);
    // After a fused post the streams are in the cache already.
    if (job.first == nullptr && visit + 1 < chunks.end * groups) {
      const Slots next = slots_at(visit + 1);
      prefetcher.add(block.x, next.tokens, job.mix.streams, next.columns(0));
    }
    const Slots slots = slots_at(visit);
    const int64_t slot = slots.tokens.begin * chunks_of(job) + slots.chunks.begin;
    project_slots(job, block.x, slots, rows, block.sums + slot * sums_per_chunk(job), workspace,
                  prefetcher);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
