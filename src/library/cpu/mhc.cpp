// Launches the mHC kernels: stages the operands, borrows workspace, and shares out the work.
#include <algorithm>
#include <utility>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/pre_plan.h"
#include "cpu/short_rows.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::Context;
using core::View;

void stage_post(Staging& staging, const core::PostCall& call, PostJob& job) {
  job.streams = call.out.shape[-2];
  job.width = call.out.shape[-1];
  staging.read(job.y, call.y);
  staging.read(job.x, call.x);
  staging.read_as_fp32(job.post, call.post);
  staging.read_as_fp32(job.comb, call.comb);
  staging.write(job.out, call.out);
}

void stage_mix_result(Staging& staging, const View& x, const View& u, const core::Norm& norm,
                      MixJob& job) {
  job.streams = x.shape[-2];
  job.width = x.shape[-1];
  job.norm_weight = staging.shared_vector(norm.weight);
  job.norm_eps = norm.eps;
  staging.write(job.u, u);
}

// One launch of a pre, with its fused post if there is one.
class PreLaunch {
 public:
  PreLaunch(const PreJob& job, int64_t tokens, const Context& context)
      : job_(job),
        tokens_(tokens),
        kernel_(kernels()),
        executor_(context.executor),
        plan_(plan_pre(job, tokens, kernel_, context)),
        sums_per_token_(chunks_of(job) * sums_per_chunk(job)),
        workspace_(plan_.workers, kernel_.workspace_floats(job.mix.streams, job.logits)),
        copies_(plan_.workers, plan_.streams_out || plan_.row_shares > 1
                                   ? plan_.block_tokens * copy_bytes_per_token(job) / 4
                                   : 0) {}

  void run() const { plan_.column_shares* plan_.row_shares == 1 ? run_whole() : run_shared(); }

 private:
  [[nodiscard]] PreBlock block_at(int64_t index, float* sums) const {
    const Range tokens = core::up_to(index * plan_.block_tokens, plan_.block_tokens, tokens_);
    return {tokens, job_.mix.x.from(tokens.begin), sums};
  }

  [[nodiscard]] Range columns_of(Range chunks) const {
    return {chunks.begin * kChunk, core::min(chunks.end * kChunk, job_.mix.width)};
  }

  [[nodiscard]] Rows copy_of(int64_t worker) const {
    const int64_t stride = copy_stride(job_);
    return {reinterpret_cast<std::byte*>(copies_[worker]), job_.mix.x.dtype,
            job_.mix.streams * stride, stride};
  }

  // The post goes over whole rows in address order, which is what memory serves fastest.
  void post(const PreBlock& block, Range chunks, const Rows& streamed, int64_t worker,
            bool is_repeat = false) const {
    if (job_.first == nullptr) return;
    PostJob own = *job_.first;
    for (Rows* const rows : {&own.y, &own.x, &own.post, &own.comb})
      *rows = rows->from(block.tokens.begin);
    own.bypass_cache = streamed.data != nullptr;
    own.is_from_memory = tokens_ * copy_bytes_per_token(job_) >= kStreamsPastCache;
    own.out = own.bypass_cache ? streamed : block.x;
    if (own.bypass_cache) own.copy = block.x;
    const Range columns = columns_of(chunks);
    if (!is_delayed() || is_repeat)
      return kernel_.post(own, {0, length(block.tokens)}, columns, workspace_[worker]);
    // A delayed mix need not wait for the projection, so it finds each piece in the nearest cache.
    MixJob mix = {block.x, job_.delayed_pre.from(block.tokens.begin),
                  job_.mix.u.from(block.tokens.begin), own.streams, own.width};
    mix.bypass_cache =
        own.is_from_memory && job_.mix.norm_weight == nullptr && suits_bypassing(mix.u, mix.width);
    for (int64_t token = 0; token < length(block.tokens); ++token) {
      kernel_.post(own, {token, token + 1}, columns, workspace_[worker]);
      kernel_.mix(mix, {token, token + 1}, columns);
    }
  }

  [[nodiscard]] bool is_delayed() const { return job_.delayed_pre.data != nullptr; }

  void finish(const PreBlock& block, Range columns, int64_t worker) const {
    kernel_.finish(job_, block, columns, workspace_[worker]);
    if (const MixJob& mix = job_.mix; is_delayed() && mix.norm_weight != nullptr)
      kernel_.rms_norm({mix.u, mix.u, {}, {}, mix.width, mix.norm_weight, mix.norm_eps},
                       block.tokens);
  }

  void run_whole() const {
    const WorkerWorkspace sums(plan_.workers, plan_.block_tokens * sums_per_token_);
    const Range chunks = {0, chunks_of(job_)};
    executor_.for_each(plan_.blocks, plan_.workers, [&](int64_t task, int64_t worker) {
      PreBlock block = block_at(spread(task, plan_.blocks, plan_.workers), sums[worker]);
      const Rows streamed = plan_.streams_out ? std::exchange(block.x, copy_of(worker)) : Rows{};
      post(block, chunks, streamed, worker);
      // Each stream of each row of fn is on a page of its own. A band's pages fit in the TLB.
      const int64_t bands = core::divide_up(job_.logits * job_.mix.streams, 768);
      for (int64_t band = 0; band < bands; ++band)
        kernel_.project(job_, block, chunks, core::share_of(job_.logits, bands, band, 6),
                        workspace_[worker]);
      finish(block, columns_of(chunks), worker);
    });
  }

  // Only a few tokens for each worker come this way, so their sums are bounded.
  void run_shared() const {
    core::Workspace shared;
    float* const sums = shared.floats(tokens_ * sums_per_token_);
    const auto block_of = [&](int64_t index) {
      return block_at(index, sums + index * plan_.block_tokens * sums_per_token_);
    };
    const auto project = [&](int64_t index, int64_t part, int64_t worker) {
      PreBlock block = block_of(index);
      const Range chunks =
          core::share_of(chunks_of(job_), plan_.column_shares, part % plan_.column_shares);
      const Range rows = core::share_of(job_.logits, plan_.row_shares, part / plan_.column_shares);
      // To repeat a small post costs less than to wait for the thread that has the first rows.
      if (job_.first != nullptr && part >= plan_.column_shares) block.x = copy_of(worker);
      post(block, chunks, {}, worker, part >= plan_.column_shares);
      kernel_.project(job_, block, chunks, rows, workspace_[worker]);
    };
    // A thread mixes the columns that it has in its cache, unless a norm needs whole rows.
    const bool is_by_columns =
        job_.mix.norm_weight == nullptr && job_.mix.u.data != nullptr && !is_delayed();
    const int64_t parts = plan_.column_shares * plan_.row_shares;
    const int64_t finishers =
        std::min({is_by_columns ? plan_.column_shares : plan_.block_tokens, parts,
                  core::Meeting::kMostShares,
                  workers_for(4 * plan_.block_tokens * copy_bytes_per_token(job_), executor_)});
    const auto second = [&](int64_t index, int64_t share, int64_t worker) {
      const PreBlock block = block_of(index);
      if (is_by_columns) {
        finish(block, columns_of(core::share_of(chunks_of(job_), finishers, share)), worker);
      } else {
        const Range own = core::share_of(length(block.tokens), finishers, share);
        finish({{block.tokens.begin + own.begin, block.tokens.begin + own.end},
                block.x.from(own.begin),
                block.sums + own.begin * sums_per_token_},
               {0, job_.mix.width}, worker);
      }
    };
    executor_.for_each_then(plan_.blocks, parts, finishers, plan_.workers, project, second);
  }

  const PreJob& job_;
  int64_t tokens_;
  const Kernels& kernel_;
  const core::Executor& executor_;
  PrePlan plan_;
  int64_t sums_per_token_;
  WorkerWorkspace workspace_, copies_;
};

}  // namespace

void mix(const core::MixCall& call, const Context& context) {
  if (call.u.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 2, context.executor);
  MixJob job;
  staging.read(job.x, call.x);
  stage_mix_result(staging, call.x, call.u, call.norm, job);
  staging.read_as_fp32(job.pre, call.pre);
  if (!call.pre) {
    float* const equal_shares = staging.workspace().floats(job.streams);
    std::fill_n(equal_shares, job.streams, 1 / static_cast<float>(job.streams));
    job.pre.data = reinterpret_cast<std::byte*>(equal_shares);
  }
  const int64_t bytes_per_token = (bytes_of(call.x) + bytes_of(call.u)) / staging.tokens();
  const auto kernel = kernels().mix;
  staging.for_each_slab([&](int64_t tokens) {
    if (!call.norm.weight && has_short_rows(job.pre, job.width, tokens)) {
      return run_across_tokens({&job.x, job.streams}, {&job.u, 1}, job.width, tokens, 0, context,
                               [&](const Rows& x, const Rows& u, int64_t width, float*) {
                                 kernel({x, job.pre, u, job.streams, width}, {0, 1}, {0, width});
                               });
    }
    job.bypass_cache = !call.norm.weight && suits_bypassing(job.u, job.width) &&
                       should_bypass_cache(tokens * bytes_per_token, context);
    for_each_rectangle(tokens, job.width, call.norm.weight ? job.width : kStrip,
                       tokens * bytes_per_token, 0, context,
                       [&](Range rows, Range columns, float*) { kernel(job, rows, columns); });
  });
}

void post(const core::PostCall& call, const Context& context) {
  if (call.out.count() == 0) return;
  Staging staging(call.out, call.out.rank() - 2, context.executor);
  PostJob job;
  stage_post(staging, call, job);
  const int64_t bytes_per_token =
      (bytes_of(call.y) + bytes_of(call.x) + bytes_of(call.out)) / staging.tokens();
  const Kernels& kernel = kernels();
  staging.for_each_slab([&](int64_t tokens) {
    const int64_t floats = call.comb ? kernel.workspace_floats(job.streams, 0) : 0;
    if (!(call.x && call.y) && has_short_rows(call.x ? job.comb : job.post, job.width, tokens)) {
      return run_across_tokens(
          {call.x ? &job.x : &job.y, call.x ? job.streams : 1}, {&job.out, job.streams}, job.width,
          tokens, floats, context,
          [&](const Rows& in, const Rows& out, int64_t width, float* workspace) {
            PostJob own = job;
            (call.x ? own.x : own.y) = in;
            own.out = out;
            own.width = width;
            kernel.post(own, {0, 1}, {0, width}, workspace);
          });
    }
    job.is_from_memory = tokens * bytes_per_token >= kBytesPastCache;
    // In place, each line is already in the cache when it is written.
    job.bypass_cache = job.out.data != job.x.data && suits_bypassing(job.out, job.width) &&
                       should_bypass_cache(tokens * bytes_per_token, context);
    for_each_rectangle(tokens, job.width, kStrip, tokens * bytes_per_token, floats, context,
                       [&](Range rows, Range columns, float* workspace) {
                         kernel.post(job, rows, columns, workspace);
                       });
  });
}

void pre(const core::PostCall* first, const core::PreCall& call, const Context& context) {
  if (call.x.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 2, context.executor);
  PostJob post_job;
  PreJob job;
  if (first != nullptr) {
    stage_post(staging, *first, post_job);
    job.first = &post_job;
  } else {
    staging.read(job.mix.x, call.x);
  }
  stage_mix_result(staging, call.x, call.u, call.norm, job.mix);
  staging.write(job.mix.pre, call.pre);
  staging.write(job.post, call.post);
  staging.write(job.comb, call.comb);
  staging.write(job.saved, call.saved);
  staging.read_as_fp32(job.delayed_pre, call.delayed_pre);
  const View fn = weights_for(call.fn, staging.tokens(), staging.workspace(), context.executor);
  job.fn = {fn.data, fn.dtype, fn.strides[0], job.mix.width};
  job.logits = fn.shape[0];
  job.scale = staging.shared_vector(call.scale);
  job.base = staging.shared_vector(call.base);
  job.variant = call.variant;
  staging.for_each_slab([&](int64_t tokens) {
    if (first != nullptr) job.mix.x = post_job.out;
    PreLaunch(job, tokens, context).run();
  });
}

void sinkhorn(const core::SinkhornCall& call, const Context& context) {
  Staging staging(call.comb, call.comb.rank() - 2, context.executor);
  SinkhornJob job;
  job.streams = call.comb.shape[-1];
  job.variant = call.variant;
  staging.read_as_fp32(job.logits, call.logits);
  staging.write(job.comb, call.comb);
  const Kernels& kernel = kernels();
  staging.for_each_slab([&](int64_t tokens) {
    for_each_sinkhorn_share(
        job, tokens, kernel.workspace_floats(job.streams, job.streams * job.streams), context,
        [&](Range share, float* workspace) { kernel.sinkhorn(job, share, workspace); });
  });
}

}  // namespace plait::cpu
