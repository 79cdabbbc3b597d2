#include "comm/short_call.h"

#include "comm/matrix.h"
#include "core/memory.h"
#include "cpu/dispatch.h"

namespace plait::comm {
namespace {

Tile all_of(const core::View& view) { return {{0, 1}, {0, view.count()}}; }

// The values of `whole` that make a rank's share of its first axis.
Range values_in(const core::View& whole, int64_t ranks, int64_t rank) {
  const Range rows = core::share_of(whole.shape[0], ranks, rank);
  const int64_t unit = whole.shape.from(1).product();
  return {rows.begin * unit, rows.end * unit};
}

}  // namespace

bool is_short(const Call& call, const Group& group) {
  const core::View& whole = call.pattern == Pattern::kAllGather ? call.out : call.x;
  return !call.b && group.hosts() == 1 && whole.device.kind == PLAIT_CPU &&
         whole.count() * core::size_of(whole.dtype) <= kMostBytesInOneRound;
}

void write_short(const Call& call, std::byte* to, const core::Executor& executor) {
  // A share that is too long for total_rows is refused once the headers are compared.
  const int64_t count =
      core::min(call.x.count(), kMostBytesInOneRound / core::size_of(call.x.dtype));
  Matrix(call.x, call.x.count(), executor).read(all_of(call.x), {0, count}, to);
}

void finish_short(const Call& call, std::span<const std::byte*> values, int rank,
                  const core::Executor& executor) {
  const Matrix out(call.out, call.out.count(), executor);
  const Tile tile = all_of(call.out);
  const int ranks = static_cast<int>(values.size());
  if (call.pattern == Pattern::kAllGather) {
    for (int peer = 0; peer < ranks; ++peer)
      out.write(tile, values_in(call.out, ranks, peer), values[peer]);
    return;
  }
  if (call.pattern == Pattern::kReduceScatter) {
    const int64_t skipped = values_in(call.x, ranks, rank).begin * core::size_of(call.x.dtype);
    for (const std::byte*& first : values) first += skipped;
  }
  std::byte* const run = out.run_of(tile, tile.columns);
  core::Workspace workspace;
  std::byte* const to = run != nullptr ? run : workspace.bytes(kMostBytesInOneRound);
  cpu::kernels().sum_ranks({values.data(), ranks, call.x.dtype, to, call.out.dtype}, tile.columns,
                           nullptr);
  if (run == nullptr) out.write(tile, tile.columns, to);
}

}  // namespace plait::comm
