// The heuristics that fill in the knobs that a caller leaves at zero.
#pragma once

#include <algorithm>

#include "comm/collectives.h"
#include "cpu/product_job.h"
#include "cuda/peers.h"

namespace plait::comm {

// Every collective sees its arrays as matrices. The first axis of one that is shared out, and the
// last of a product, keep their meaning.
inline int64_t columns_of(const Call& call) {
  if (call.b) return call.b.shape[1];
  return call.pattern == Pattern::kAllReduce ? call.x.count() : call.x.shape.from(1).product();
}

inline int64_t rows_of(const Call& call) {
  if (call.b) return call.x.shape.first(call.x.rank() - 1).product();
  return call.pattern == Pattern::kAllReduce ? 1 : call.x.shape[0];
}

inline core::Plan cpu_plan_for(const Call& call, const Group& group, int threads) {
  // A tile stays in the threads' caches until it is reduced. Between hosts there are enough tiles
  // that little is left to wait for after the last, but none so small that it is all latency.
  const int64_t tile_bytes = core::min(std::max(threads, 2) * (int64_t{256} << 10), kSlotBytes);
  constexpr int64_t kLeastRemoteTileBytes = 32 << 10;
  constexpr int64_t kRemoteTiles = 16;
  const bool is_remote = group.hosts() > 1;
  const int64_t rows = std::max<int64_t>(rows_of(call), 1);
  const int64_t columns = std::max<int64_t>(columns_of(call), 1);
  core::Plan plan = {.lag = is_remote || !call.b ? 2 : 1};
  if (call.pattern == Pattern::kAllGather && call.b) {
    // Each tile packs all of b again, so tall ones are worth a great deal.
    plan.tile_rows = group.size() * (is_remote ? std::max<int64_t>(rows / 8, 96) : rows);
  } else if (call.b) {
    const int64_t bytes =
        is_remote ? std::clamp(rows * columns * 4 / kRemoteTiles, kLeastRemoteTileBytes, tile_bytes)
                  : tile_bytes;
    const int64_t blocks = core::divide_up(rows, 2 * cpu::kMostTaskRows);
    plan.tile_rows = core::round_up(core::divide_up(rows, blocks), group.size());
    plan.tile_columns =
        core::round_up(core::divide_up(bytes / 4, plan.tile_rows), cpu::kBlockColumns);
  } else {
    const int64_t values =
        std::max<int64_t>(tile_bytes, is_remote ? 2 << 20 : 0) / core::size_of(call.x.dtype);
    const int64_t least_rows = call.pattern == Pattern::kAllReduce ? 1 : group.size();
    plan.tile_columns = core::min(columns, core::divide_up(values, least_rows));
    plan.tile_rows = std::max(values / plan.tile_columns, least_rows);
  }
  return plan;
}

// Tiles are as tall as they can be, so that each has rows for every rank, and as wide as then fits.
inline core::Plan gpu_plan_for(const Call& call) {
  constexpr int64_t kMatmulTileColumns = 256;
  if (call.pattern == Pattern::kAllGather)
    return {.tile_rows = INT32_MAX, .tile_columns = INT32_MAX, .lag = 1};
  const int64_t values = cuda::kSlotBytes / (call.b ? 4 : core::size_of(call.x.dtype));
  const int64_t rows = std::clamp<int64_t>(rows_of(call), 1, values / kMatmulTileColumns);
  return {.tile_rows = rows,
          .tile_columns = values / rows / kMatmulTileColumns * kMatmulTileColumns,
          .lag = 2};
}

inline core::Plan plan_for(const Call& call, const Group& group, const core::Context& context) {
  core::Plan given = context.plan;
  const core::Plan plan = call.x.device.kind == PLAIT_CPU
                              ? cpu_plan_for(call, group, context.executor.threads())
                              : gpu_plan_for(call);
  given.tile_rows = core::knob_or(given.tile_rows, plan.tile_rows);
  given.tile_columns = core::knob_or(given.tile_columns, plan.tile_columns);
  given.lag = core::knob_or(given.lag, plan.lag);
  return given;
}

}  // namespace plait::comm
