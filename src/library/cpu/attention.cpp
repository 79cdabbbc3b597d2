// Launches attention: cuts the queries into blocks that share a head of keys and values.
#include "cpu/attention.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

// More rows widen the keys less often, but compute more of what their masks hide.
constexpr int64_t kBlockQueries = 64;
constexpr int64_t kMostScores = 1 << 20;  // of one block
// In multiply-adds. Handing work to a thread costs about the first, and four stages the second.
constexpr double kAttentionPerWorker = 1 << 16;
constexpr double kWorkOfStages = 1 << 19;

double work_of(const AttentionJob& job, int64_t kv_heads) {
  return static_cast<double>(job.queries * kv_heads * job.group) *
         static_cast<double>(job.key_width + job.value_width) *
         static_cast<double>(core::min(job.keys, job.end_offset - job.first_offset));
}

struct Blocks {
  int64_t head_blocks, positions, position_blocks;
  int64_t tasks_end;  // in the numbering of all the jobs' blocks
};

class AttentionLaunch {
 public:
  AttentionLaunch(std::span<const AttentionJob> jobs, int64_t kv_heads,
                  const core::Executor& executor)
      : jobs_(jobs), executor_(executor) {
    for (const AttentionJob& job : jobs) work_ += work_of(job, kv_heads);
    workers_ = static_cast<int64_t>(
        std::clamp<double>(work_ / kAttentionPerWorker, 1, executor.threads()));
    const int64_t wanted = core::divide_up(workers_, std::ssize(jobs) * kv_heads);  // for each head
    for (const AttentionJob& job : jobs) {
      const int64_t most_rows = std::clamp<int64_t>(kMostScores / (job.keys + 1), 8, kBlockQueries);
      // With too few blocks for the threads, as in decoding, a group's heads are shared out too.
      const int64_t head_blocks =
          std::max(core::divide_up(job.group, most_rows),
                   core::min(wanted / job.queries, core::divide_up(job.group, 8)));
      const int64_t heads = core::divide_up(job.group, head_blocks);
      const int64_t positions = core::min(
          most_rows / heads, core::divide_up(job.queries, core::divide_up(wanted, head_blocks)));
      const int64_t position_blocks = core::divide_up(job.queries, positions);
      tasks_ += kv_heads * head_blocks * position_blocks;
      cuts_.push_back({head_blocks, positions, position_blocks, tasks_});
      shared_floats_ =
          std::max(shared_floats_, kernels().attention_shared_floats(job, heads * positions));
      own_floats_ = std::max(own_floats_, kernels().attention_own_floats(job, heads * positions));
    }
  }

  // Blocks go whole to the workers, in rounds. Those of a last round that would leave a third of
  // the workers idle are each shared among all of them.
  void run() const {
    const int64_t left = tasks_ % workers_;
    const double saved = work_ / static_cast<double>(tasks_) *
                         static_cast<double>(workers_ - left) / static_cast<double>(workers_);
    const bool is_staged =
        left > 0 && tasks_ < 4 * workers_ && 3 * left <= 2 * workers_ && saved >= kWorkOfStages;
    const int64_t whole = tasks_ - (is_staged ? left : 0);
    const WorkerWorkspace workspace(is_staged ? workers_ : core::min(workers_, tasks_),
                                    shared_floats_ + own_floats_);
    const auto attend_whole = [&](int64_t task, int64_t worker) {
      const auto [job, block] = block_of(task);
      kernels().attend(*job, block, workspace[worker] + own_floats_, workspace[worker]);
    };
    executor_.for_each(whole, workers_, attend_whole);
    if (is_staged && !run_stages({whole, tasks_}, workspace)) {
      executor_.for_each(left, workers_,
                         [&](int64_t task, int64_t worker) { attend_whole(whole + task, worker); });
    }
  }

 private:
  // The last queries see the most keys, so they go first.
  [[nodiscard]] std::pair<const AttentionJob*, QueryBlock> block_of(int64_t task) const {
    const auto cut = std::ranges::upper_bound(cuts_, task, {}, &Blocks::tasks_end);
    const AttentionJob& job = jobs_[cut - cuts_.begin()];
    const int64_t index = cut->tasks_end - 1 - task;
    const int64_t heads = index / cut->position_blocks;
    const Range own = core::share_of(job.group, cut->head_blocks, heads % cut->head_blocks);
    const int64_t first_head = heads / cut->head_blocks * job.group;
    return {
        &job,
        {core::up_to(index % cut->position_blocks * cut->positions, cut->positions, job.queries),
         {first_head + own.begin, first_head + own.end}}};
  }

  // Returns false if the blocks must be done again.
  [[nodiscard]] bool run_stages(Range tasks, const WorkerWorkspace& own) const {
    core::Workspace workspace;
    float* const shared = workspace.floats(length(tasks) * shared_floats_);
    std::atomic<bool> is_right = true;
    for (const AttentionStage stage : kAttentionStages) {
      const int64_t shares =
          stage == AttentionStage::kListKeys ? 1 : workers_ / std::gcd(workers_, length(tasks));
      executor_.for_each(length(tasks) * shares, workers_, [&](int64_t part, int64_t worker) {
        const int64_t index = part % length(tasks);
        const auto [job, block] = block_of(tasks.begin + index);
        if (!kernels().attend_in_stages(*job, block, stage, part / length(tasks), shares,
                                        shared + index * shared_floats_, own[worker])) {
          is_right = false;
        }
      });
    }
    return is_right;
  }

  std::span<const AttentionJob> jobs_;
  const core::Executor& executor_;
  std::vector<Blocks> cuts_;
  double work_ = 0;
  int64_t workers_;
  int64_t tasks_ = 0;
  int64_t shared_floats_ = 0, own_floats_ = 0;
};

Heads heads_of(const core::View& view, int64_t item) {
  if (!view) return {};
  return {view.data + item * view.strides[0] * core::size_of(view.dtype), view.dtype,
          view.strides[2], view.strides[1]};
}

}  // namespace

void attend(std::span<const AttentionJob> jobs, int64_t kv_heads, const core::Executor& executor) {
  if (!jobs.empty()) AttentionLaunch(jobs, kv_heads, executor).run();
}

void attention(const core::AttentionCall& call, const core::Context& context) {
  if (call.out.count() == 0) return;
  const core::Executor& executor = context.executor;
  core::Workspace shared;
  const AdjacentRows q(call.q, executor), k(call.k, executor), v(call.v, executor);
  const AdjacentRows mask(call.mask, executor);
  const AdjacentRows out(call.out, executor, false);
  const int64_t queries = call.q.shape[2];
  const int64_t keys = call.k.shape[2];
  const int64_t kv_heads = call.k.shape[1];
  const int64_t reach = call.window > 0 ? call.window : keys + queries;
  const AttentionJob common = {{},
                               {},
                               {},
                               {},
                               {},
                               queries,
                               keys,
                               call.q.shape[3],
                               call.v.shape[3],
                               call.q.shape[1] / kv_heads,
                               as_fp32(call.sinks, shared, executor),
                               call.scale,
                               keys - queries - reach + 1,
                               keys - queries + (call.is_causal ? 1 : reach)};

  // So many items at a time, that memory does not grow with the batch.
  constexpr int64_t kMostJobs = 1024;
  std::vector<AttentionJob> jobs;
  for (int64_t item = 0; item < call.q.shape[0]; ++item) {
    AttentionJob& job = jobs.emplace_back(common);
    for (const auto& [to, from] :
         {std::pair(&job.q, &q), {&job.k, &k}, {&job.v, &v}, {&job.mask, &mask}, {&job.out, &out}})
      *to = heads_of(from->view, item);
    if (std::ssize(jobs) < kMostJobs && item + 1 < call.q.shape[0]) continue;
    attend(jobs, kv_heads, executor);
    jobs.clear();
  }
  if (out.view.data != call.out.data) copy_array(out.view, call.out, executor);
}

}  // namespace plait::cpu
