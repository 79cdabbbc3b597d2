// Launches the mHC kernels: stages the operands, borrows memory, and shares out the work.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/elementwise.h"
#include "cuda/kernels/finish.h"
#include "cuda/kernels/project.h"
#include "cuda/parameters.h"

namespace plait::cuda {
namespace {

using core::Context;

PostJob stage_post(Staging& staging, const core::PostCall& call) {
  const Extent extent = extent_of(call.out);
  const bool is_overwritten_too_soon =
      extent.streams != kGroupStreams && call.comb && call.x.data == call.out.data;
  return {.extent = extent,
          .y = staging.read_rows(call.y),
          .x = is_overwritten_too_soon ? staging.copy_rows(call.x) : staging.read_rows(call.x),
          .out = staging.write_rows(call.out),
          .post = staging.read_numbers(call.post),
          .comb = staging.read_numbers(call.comb)};
}

// The block sets mix when the streams would have left the cache before another kernel could. Their
// blocks wait for each other, so each needs a multiprocessor of its own.
bool should_fuse_mix(const PreJob& job, const Gpu& gpu) {
  const Extent& extent = job.extent;
  const int64_t bytes = extent.tokens * extent.streams * extent.width * core::size_of(job.x.dtype);
  return job.u && extent.streams == kGroupStreams && bytes > gpu.cache_bytes / 4 &&
         job.sums.parts <= core::min(kMostFusedChunks, gpu.multiprocessors);
}

// Gives the job as long a ring as shared memory holds, and returns the launch.
template <class T>
Grid fit_ring(PreJob& job, bool mixes, int64_t blocks, const Gpu& gpu) {
  constexpr auto kFixedBytes = int64_t{sizeof(ProjectShared)};
  constexpr auto kSlotBytes = int64_t{sizeof(TileSlot<T>)};
  const int spare = static_cast<int>((gpu.shared_bytes - kFixedBytes) / kSlotBytes) - 1;
  job.ring.lag = mixes ? std::clamp(spare - 2, 2, kLongestMixLag) : 0;
  job.ring.ahead = std::clamp(spare - job.ring.lag, 1, kMostTilesAhead);
  return {blocks, kFixedBytes + job.ring.slots() * kSlotBytes,
          mixes ? Start::kTogether : Start::kEarly};
}

template <class T>
void launch_project(PreJob& job, Queue& queue) {
  const Extent& extent = job.extent;
  const int64_t tiles = core::divide_up(extent.tokens, kTileTokens);
  const int64_t parts =
      core::divide_up(extent.width, kChunk) * core::divide_up(extent.streams, kGroupStreams);
  const int64_t set_blocks = parts * core::divide_up(job.gates.logits, kGroupRows);
  job.sums = {nullptr, static_cast<int>(parts), job.gates.logits};
  job.sums.data = queue.floats(tiles * parts * job.sums.part_stride());
  const int multiprocessors = queue.gpu().multiprocessors;
  const int64_t workers = core::knob_or(queue.context().plan.workers, multiprocessors);
  job.block_sets = block_sets_for(extent.tokens, set_blocks,
                                  static_cast<int>(core::min(workers, multiprocessors)));
  queue.context().record(&core::Plan::workers, job.block_sets * set_blocks);

  const int64_t blocks = job.block_sets * set_blocks;
  if (const Grid grid = fit_ring<T>(job, true, blocks, queue.gpu());
      should_fuse_mix(job, queue.gpu()) && grid.shared_bytes <= queue.gpu().shared_bytes) {
    job.mailbox =
        reinterpret_cast<uint64_t*>(queue.zeros(int64_t{job.block_sets} * kSetMessages * 8));
    if (queue.try_launch(project_kernel<T>, grid, job)) return;
    job.mailbox = nullptr;
  }
  const Grid grid = fit_ring<T>(job, false, blocks, queue.gpu());
  queue.launch(project_kernel<T>, grid, job);
}

template <class T>
void launch_finish(const PreJob& job, const Queue& queue) {
  if (job.extent.streams == 4) {
    queue.launch(finish_kernel<T, 4>, {finish_blocks(job), sizeof(FinishShared<4>), Start::kEarly},
                 job);
  } else {
    queue.launch(finish_kernel<T, 0>, {finish_blocks(job), sizeof(FinishShared<0>), Start::kEarly},
                 job);
  }
}

}  // namespace

void mix(const core::MixCall& call, const Context& context) {
  if (call.u.count() == 0) return;
  Queue queue(call.x.device, context);
  Staging staging(queue, call.x.rank() - 2);
  const MixJob job = {extent_of(call.x), staging.read_rows(call.x), staging.write_rows(call.u),
                      staging.read_numbers(call.pre)};
  launch_mix(job, queue);
  if (call.norm.weight) {
    PreJob rest;
    rest.extent = job.extent;
    rest.u = job.u;
    rest.norm = stage_norm(call.norm, queue);
    core::with_type(call.u.dtype, [&]<class T>() { launch_finish<T>(rest, queue); });
  }
  staging.finish();
}

void post(const core::PostCall& call, const Context& context) {
  if (call.out.count() == 0) return;
  Queue queue(call.out.device, context);
  Staging staging(queue, call.out.rank() - 2);
  launch_post(stage_post(staging, call), queue);
  staging.finish();
}

void pre(const core::PostCall* first, const core::PreCall& call, const Context& context) {
  if (call.x.count() == 0) return;
  Queue queue(call.x.device, context);
  Staging staging(queue, call.x.rank() - 2);
  PreJob job;
  job.extent = extent_of(call.x);
  job.fn = stage_fn(call.fn, job.extent, queue);
  job.gates = stage_gates(call, queue);
  job.norm = stage_norm(call.norm, queue);
  job.u = staging.write_rows(call.u);
  job.pre = staging.write_numbers(call.pre);
  job.post = staging.write_numbers(call.post);
  job.comb = staging.write_numbers(call.comb);
  job.saved = staging.write_numbers(call.saved);
  if (first == nullptr) {
    job.x = staging.read_rows(call.x);
  } else if (const PostJob post = stage_post(staging, *first); post.extent.streams == 4) {
    job.first = post;
    job.x = post.out;
  } else {
    launch_post(post, queue);
    job.x = post.out;
  }
  job.source = job.first.out ? job.first.x : job.x;
  core::with_type(call.x.dtype, [&]<class T>() {
    launch_project<T>(job, queue);
    launch_finish<T>(job, queue);
  });
  staging.finish();
}

void sinkhorn(const core::SinkhornCall& call, const Context& context) {
  if (call.comb.count() == 0) return;
  Queue queue(call.comb.device, context);
  Staging staging(queue, call.comb.rank() - 2);
  const Extent extent = extent_of(call.comb);
  const SinkhornJob job = {extent.tokens, extent.streams, call.variant,
                           staging.read_numbers(call.logits), staging.write_numbers(call.comb)};
  queue.launch(job.streams == 4 ? sinkhorn_kernel<4> : sinkhorn_kernel<0>, grid_for(job.tokens),
               job);
  staging.finish();
}

}  // namespace plait::cuda
