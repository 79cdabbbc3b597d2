#include "search/space.h"

#include "comm/plan.h"
#include "cpu/dispatch.h"
#include "cpu/pre_plan.h"
#include "cpu/product.h"
#include "cuda/backend.h"

namespace plait::tuning {
namespace {

using core::divide_up;
using core::Plan;
using Values = std::vector<int64_t>;

// Every combination of the knobs' values.
class Space {
 public:
  Space& vary(int64_t Plan::* knob, const Values& values) {
    std::vector<Candidate> product;
    for (Candidate& candidate : candidates) {
      for (const int64_t value : values) {
        candidate.plan.*knob = value;
        product.push_back(candidate);
      }
    }
    candidates = std::move(product);
    return *this;
  }

  template <class Test>
  Space& drop(const char* reason, const Test& is_invalid) {
    for (Candidate& candidate : candidates) {
      if (candidate.dropped.empty() && is_invalid(candidate.plan)) candidate.dropped = reason;
    }
    return *this;
  }

  std::vector<Candidate> candidates = {{}};
};

// Doubling from `first` until a value covers `size`, or the next would pass `most`.
Values doublings(int64_t first, int64_t size, int64_t most) {
  Values values = {first};
  while (values.back() < size && 2 * values.back() <= most) values.push_back(2 * values.back());
  return values;
}

// Only a short call can be faster on fewer threads.
Values worker_counts(int64_t threads, double multiply_adds) {
  Values values = {threads};
  while (values.back() > 1 && multiply_adds < 0x1p23 * static_cast<double>(values.back()) &&
         values.size() < 5) {
    values.push_back(values.back() / 2);
  }
  return values;
}

double product_of(const Sizes& sizes) {
  return static_cast<double>(sizes[0]) * static_cast<double>(sizes[1]) *
         static_cast<double>(sizes[2]);
}

Values block_heights(int64_t rows) {
  return doublings(rows <= 96 ? 12 : rows <= 768 ? 48 : 132, rows, cpu::kMostTaskRows);
}

Space cpu_matmul(const Problem& problem, int64_t threads) {
  const int64_t rows = problem.sizes[0];
  const int64_t columns = problem.sizes[2];
  const int64_t shares = cpu::runs_of(problem.sizes[1]) < cpu::kSlices ? 1 : cpu::kSlices;
  return Space()
      .vary(&Plan::block_rows, block_heights(rows))
      .vary(&Plan::block_columns, doublings(cpu::kGroupColumns, columns, rows <= 4 ? 4096 : 1024))
      .vary(&Plan::split_k, threads > 1 ? doublings(1, 4 * threads, cpu::kSlices) : Values{1})
      .vary(&Plan::workers,
            worker_counts(threads, product_of({rows + 6, problem.sizes[1], columns})))
      .drop("splitK is more than K has slices",
            [&](const Plan& plan) { return plan.split_k > shares; })
      .drop("the split's sums overflow their buffer",
            [&](const Plan& plan) { return plan.split_k > 1 && !cpu::can_split_k(rows, columns); })
      .drop("one worker has nobody to share K with",
            [](const Plan& plan) { return plan.split_k > 1 && plan.workers == 1; });
}

const Values kGpuTileWidths = {64, 128, 256};

Space gpu_matmul(int64_t multiprocessors) {
  return Space()
      .vary(&Plan::block_columns, kGpuTileWidths)
      .vary(&Plan::split_k, doublings(1, multiprocessors, multiprocessors));
}

// Rows are shared evenly among the ranks, so a tile's height is a multiple of their number.
Values tile_heights(const Problem& problem, int64_t rows) {
  Values values = doublings(rows < 1024 ? 32 : 128, rows, 8192);
  for (int64_t& value : values) value = core::round_up(value, problem.ranks);
  return values;
}

Space& add_lags(Space& space, const auto& tiles_of) {
  return space.vary(&Plan::lag, {1, 2, 3})
      .drop("lag is as much as there are tiles",
            [&](const Plan& plan) { return plan.lag > 1 && plan.lag >= tiles_of(plan); });
}

Space reduction(const Problem& problem) {
  const int64_t rows = problem.sizes[0];
  const int64_t columns = problem.sizes[2];
  const int64_t buffer_bytes =
      problem.device.kind == PLAIT_CPU ? comm::kSlotBytes : cuda::kSlotBytes;
  Space space;
  space.vary(&Plan::tile_rows, tile_heights(problem, rows))
      .vary(&Plan::tile_columns,
            doublings(problem.device.kind == PLAIT_CPU ? 128 : 1024, columns, 8192))
      .drop("a tile overflows the exchange buffer", [&](const Plan& plan) {
        return std::min(plan.tile_rows, rows) * std::min(plan.tile_columns, columns) * 4 >
               buffer_bytes;
      });
  return add_lags(space, [&](const Plan& plan) {
    return divide_up(rows, plan.tile_rows) * divide_up(columns, plan.tile_columns);
  });
}

Space gather(const Problem& problem) {
  const bool is_gpu = problem.device.kind == PLAIT_CUDA;
  const int64_t rows = problem.sizes[0] * problem.ranks;
  const int64_t most_rows = (is_gpu ? cuda::kSlotBytes * problem.ranks : comm::kSlotBytes) /
                            (problem.sizes[1] * core::size_of(problem.dtype));
  Space space;
  space.vary(&Plan::tile_rows, tile_heights(problem, rows))
      .drop("a tile overflows the exchange buffer",
            [&](const Plan& plan) { return std::min(plan.tile_rows, rows) > most_rows; });
  if (is_gpu) return space.vary(&Plan::block_columns, kGpuTileWidths);
  space.vary(&Plan::block_rows, {cpu::kMostTaskRows / 4, cpu::kMostTaskRows})
      .vary(&Plan::block_columns, doublings(64, problem.sizes[2], cpu::kBlockColumns))
      .drop("M0 is more than a tile has rows", [&](const Plan& plan) {
        return plan.block_rows == cpu::kMostTaskRows &&
               std::min(plan.tile_rows, rows) <= cpu::kMostTaskRows / 4;
      });
  return add_lags(space, [&](const Plan& plan) { return divide_up(rows, plan.tile_rows); });
}

Space cpu_elementwise(const Problem& problem, int64_t threads) {
  const int64_t units = problem.sizes[0] * divide_up(problem.sizes[2], cpu::kStrip);
  Values blocks = doublings(1, threads, threads - 1);
  if (threads == 1) blocks.clear();
  for (const int64_t each : doublings(1, 64, 64)) blocks.push_back(each * threads);
  return Space()
      .vary(&Plan::blocks, blocks)
      .vary(&Plan::stores, {Plan::kCachedStores, Plan::kStreamingStores})
      .drop("blockDim is more than there is work for",
            [&](const Plan& plan) { return plan.blocks > units; });
}

Space cpu_projection(const Problem& problem, int64_t threads) {
  const auto [tokens, streams, width] = problem.sizes;
  const int64_t chunks = divide_up(width, cpu::kChunk);
  return Space()
      .vary(&Plan::block_rows,
            doublings(cpu::kernels().group_tokens / 2, tokens, cpu::kMostBlockTokens))
      .vary(&Plan::split_k, doublings(1, threads > 1 ? 4 * threads : 1, 64))
      .vary(&Plan::workers,
            worker_counts(threads, product_of({tokens * (streams + 2) * streams, streams, width})))
      .drop("splitK is more than D has chunks",
            [&](const Plan& plan) { return plan.split_k > chunks; })
      .drop("the split's sums overflow their buffer",
            [rows = tokens](const Plan& plan) {
              return plan.split_k > 1 && rows > cpu::kMostSplitTokens;
            })
      .drop("one worker has nobody to share D with",
            [](const Plan& plan) { return plan.split_k > 1 && plan.workers == 1; });
}

Space space_of(const Problem& problem, int threads) {
  const bool is_gpu = problem.device.kind == PLAIT_CUDA;
  const int64_t units = is_gpu ? cuda::machine().gpus[problem.device.index].multiprocessors : 0;
  switch (family_of(problem.op)) {
    case Family::kMatmul:
    case Family::kLinear:
      return is_gpu ? gpu_matmul(units) : cpu_matmul(problem, threads);
    case Family::kReduction:
      return reduction(problem);
    case Family::kGather:
      return gather(problem);
    case Family::kElementwise:
      return is_gpu ? Space().vary(&Plan::blocks, doublings(units, 64 * units, 64 * units))
                    : cpu_elementwise(problem, threads);
    case Family::kProjection:
      return is_gpu ? Space().vary(&Plan::workers, {divide_up(units, 4), divide_up(units, 2),
                                                    divide_up(3 * units, 4)})
                    : cpu_projection(problem, threads);
  }
  return {};
}

}  // namespace

std::vector<Candidate> candidates_for(const Problem& problem, int threads) {
  return space_of(problem, threads).candidates;
}

}  // namespace plait::tuning
