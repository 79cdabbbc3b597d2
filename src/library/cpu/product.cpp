#include "cpu/product.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

// Work is counted in multiply-adds. Reading a weight costs about as much as a few rows do.
constexpr int64_t kRowsOfReading = 4;
// Handing work to a thread costs about this much.
constexpr double kWorkPerWorker = 3 << 16;
// Long calls get several tasks for each worker, so that a slowed core does less of them.
constexpr double kWorkPerTask = 1 << 24;
constexpr int64_t kMostLinedUpRows = 64;

double work_of(const ProductJob& job) {
  return static_cast<double>(job.rows + kRowsOfReading) * static_cast<double>(job.weight.columns) *
         static_cast<double>(runs_of(job.weight.depth) * kRun);
}

bool is_gated(const ProductJob& job) { return job.epilogue.gate.data != nullptr; }

bool is_gate(std::span<const ProductJob> jobs, size_t index) {
  return index + 1 < jobs.size() && is_gated(jobs[index + 1]);
}

struct Crew {
  int64_t workers, tasks;
};

Crew crew_for(double work, const core::Context& context) {
  const auto wanted =
      static_cast<int64_t>(std::clamp<double>(work / kWorkPerWorker, 1, PLAIT_MAX_THREADS));
  const int64_t workers =
      core::min(core::knob_or(context.plan.workers, wanted), context.executor.threads());
  const double each = std::floor(work / static_cast<double>(workers) / kWorkPerTask);
  context.record(&Plan::workers, workers);
  return {workers, workers * static_cast<int64_t>(std::clamp(each, 1.0, 16.0))};
}

// Several products of a few rows, as in decoding. Their groups of columns stand in one line, and
// each task takes an equal stretch of it, wherever one product ends and the next begins.
void multiply_lined_up(std::span<const ProductJob> jobs, const core::Context& context) {
  core::Workspace workspace;
  auto* const starts = reinterpret_cast<int64_t*>(workspace.bytes(8 * (std::ssize(jobs) + 1)));
  const auto groups_of = [](const ProductJob& job) {
    return core::divide_up(job.weight.columns, kGroupColumns);
  };
  // In sixteenths of a multiply-add. Decoding a narrow weight costs more than reading it.
  const auto cost_of_group = [](const ProductJob& job) {
    const int64_t reading = 2 * kRowsOfReading * (core::bits_of(job.weight.format) + 4) / 3;
    return (16 * job.rows + reading) * runs_of(job.weight.depth) * (is_gated(job) ? 2 : 1);
  };
  double work = 0;
  int64_t floats = starts[0] = 0;
  for (size_t index = 0; index < jobs.size(); ++index) {
    const ProductJob& job = jobs[index];
    work += work_of(job);
    floats = std::max(floats, product_workspace_floats(job.weight, job.rows));
    starts[index + 1] =
        starts[index] + (is_gate(jobs, index) ? 0 : groups_of(job) * cost_of_group(job));
  }
  const Crew crew = crew_for(work, context);
  level_for_products(jobs[0].x.dtype);  // asks for AMX here, where a failure can be thrown
  const WorkerWorkspace own(crew.workers, floats);
  context.executor.for_each(crew.tasks, crew.workers, [&](int64_t number, int64_t worker) {
    const Range stretch = core::share_of(starts[jobs.size()], crew.tasks, number);
    for (auto index = std::upper_bound(starts, starts + jobs.size(), stretch.begin) - starts - 1;
         starts[index] < stretch.end; ++index) {
      const ProductJob& job = jobs[index];
      const auto column_at = [&](int64_t place) {
        const int64_t within = std::clamp(place, starts[index], starts[index + 1]) - starts[index];
        const int64_t group = (within + cost_of_group(job) / 2) / cost_of_group(job);
        return core::min(group * kGroupColumns, job.weight.columns);
      };
      const ProductTask task = {{0, job.rows},
                                {column_at(stretch.begin), column_at(stretch.end)},
                                {0, runs_of(job.weight.depth)}};
      if (length(task.columns) == 0) continue;
      if (is_gated(job)) multiply_task(jobs[index - 1], task, own[worker]);
      multiply_task(job, task, own[worker]);
    }
  });
}

// How one job is cut into tasks. None of it can change a result.
struct Cut {
  int64_t down, across, shares_of_k;
  int64_t column_unit;
  int64_t tasks_end;  // in the numbering of all the jobs' tasks
};

class ProductLaunch {
 public:
  ProductLaunch(std::span<const ProductJob> jobs, const core::Context& context)
      : jobs_(jobs),
        context_(context),
        level_(level_for_products(jobs[0].x.dtype)),
        cuts_(reinterpret_cast<Cut*>(workspace_.bytes(std::ssize(jobs) * int64_t{sizeof(Cut)}))) {
    const bool has_pairs = jobs[0].x.dtype == PLAIT_BF16 && level_.bf16_product.multiply != nullptr;
    tile_rows_ = has_pairs ? level_.bf16_product.tile_rows : level_.products.tile_rows;
    double work = 0;
    for (const ProductJob& job : jobs) work += work_of(job);
    const Crew crew = crew_for(work, context);
    workers_ = crew.workers;
    const auto tasks = static_cast<double>(crew.tasks);
    for (size_t index = 0; index < jobs.size(); ++index) {
      const ProductJob& job = jobs[index];
      const double share = work_of(job) * (is_gated(job) ? 2 : 1) / work;
      Cut& cut = cuts_[index] = choose_cut(job, std::max<int64_t>(std::lround(tasks * share), 1));
      // A gate has no tasks of its own.
      cut.tasks_end = tasks_ += is_gate(jobs, index) ? 0 : cut.down * cut.across * cut.shares_of_k;
      floats_ = std::max(
          floats_, level_.products.workspace_floats(job.weight, length(rows_of(job, cut, 0))));
    }
    context.record(&Plan::block_rows, length(rows_of(jobs[0], cuts_[0], 0)));
    context.record(&Plan::block_columns,
                   core::round_up(length(task_of(jobs[0], cuts_[0], 0).columns), kGroupColumns));
    context.record(&Plan::split_k, cuts_[0].shares_of_k);
  }

  void run() {
    const WorkerWorkspace own(core::min(workers_, tasks_), floats_);
    if (cuts_[0].shares_of_k > 1) return run_split(own);
    // Threads that meet on a fresh huge page would each clear it.
    const bool is_spread = jobs_.size() == 1 && jobs_[0].weight.depth <= 2 * kRun;
    context_.executor.for_each(tasks_, workers_, [&](int64_t number, int64_t worker) {
      if (is_spread) number = spread(number, tasks_, core::min(workers_, tasks_));
      const Cut* const cut =
          std::ranges::upper_bound(cuts_, cuts_ + jobs_.size(), number, {}, &Cut::tasks_end);
      const ProductJob* const job = &jobs_[cut - cuts_];
      const ProductTask task = task_of(*job, *cut, cut->tasks_end - 1 - number);
      if (is_gated(*job)) multiply_task(job[-1], task, own[worker]);
      multiply_task(*job, task, own[worker]);
    });
  }

 private:
  // Each task reads its share of x and of the weight, so those that are nearly square read least.
  // Cutting K costs only its sums, which is less still if the result is small.
  [[nodiscard]] Cut choose_cut(const ProductJob& job, int64_t tasks) const {
    using core::divide_up;
    const Plan& plan = context_.plan;
    const WeightMatrix& weight = job.weight;
    const int64_t groups = divide_up(weight.columns, kGroupColumns);
    const int64_t tiles = divide_up(job.rows, tile_rows_);
    // Many rows are packed again for each block of columns, so they get whole blocks if there are
    // enough.
    const bool has_whole_blocks =
        plan.block_columns == 0 && job.rows > 64 && weight.columns >= 2 * kBlockColumns * workers_;
    Cut cut = {
        divide_up(tiles,
                  divide_up(core::min(core::knob_or(plan.block_rows, kMostTaskRows), kMostTaskRows),
                            tile_rows_)),
        plan.block_columns > 0 ? divide_up(groups, divide_up(plan.block_columns, kGroupColumns))
                               : 1,
        shares_of_k(job, tasks), has_whole_blocks ? kBlockColumns : kGroupColumns, 0};
    const int64_t units = divide_up(weight.columns, cut.column_unit);
    const auto is_enough = [&] {
      const int64_t made = cut.down * cut.across * cut.shares_of_k;
      const bool is_even = jobs_.size() > 1 || made % workers_ == 0 || made >= 6 * workers_;
      // Each cut of the rows decodes the weights again, so that is done only to fill the workers.
      return is_even && made >= (cut.across == units ? core::min(tasks, workers_) : tasks);
    };
    while (!is_enough()) {
      const bool has_rows = plan.block_rows == 0 && cut.down < tiles;
      const bool has_columns = plan.block_columns == 0 && cut.across < units;
      if (!has_rows && !has_columns) break;
      const bool is_tall =
          job.rows / cut.down > 2 * weight.columns / cut.across && !has_whole_blocks;
      ++(has_rows && (!has_columns || is_tall) ? cut.down : cut.across);
    }
    return cut;
  }

  [[nodiscard]] int64_t shares_of_k(const ProductJob& job, int64_t tasks) const {
    const WeightMatrix& weight = job.weight;
    const int64_t runs = runs_of(weight.depth);
    if (jobs_.size() > 1 || job.epilogue.residual.data != nullptr || runs != weight.whole_runs ||
        runs < kSlices || !can_split_k(job.rows, weight.columns)) {
      return 1;
    }
    const int64_t padded = core::round_up(weight.columns, kGroupColumns);
    const bool is_small = job.rows * padded <= 16 * (job.rows + padded) + 4096;
    // A weight along N is read in longer lines if its columns stay together.
    const bool has_few_groups =
        padded / kGroupColumns < 4 * workers_ || weight.layout == WeightLayout::kAlongN;
    const int64_t wanted = is_small && has_few_groups ? core::min(tasks, workers_) : 1;
    const int64_t shares = context_.plan.split_k > 0
                               ? std::bit_floor<uint64_t>(context_.plan.split_k)
                           : std::has_single_bit<uint64_t>(wanted) ? wanted
                                                                   : kSlices;
    return core::min(shares, kSlices);
  }

  [[nodiscard]] Range rows_of(const ProductJob& job, const Cut& cut, int64_t index) const {
    return core::share_of(job.rows, cut.down, index, tile_rows_);
  }

  // Neighbours in this order share their rows of x.
  [[nodiscard]] ProductTask task_of(const ProductJob& job, const Cut& cut, int64_t index) const {
    return {rows_of(job, cut, index / cut.across),
            core::share_of(job.weight.columns, cut.across, index % cut.across, cut.column_unit),
            {0, runs_of(job.weight.depth)}};
  }

  // Each share of K is a subtree of the slices, and the shares are added as ranks would be.
  void run_split(const WorkerWorkspace& own) {
    const ProductJob& job = jobs_[0];
    const Cut& cut = cuts_[0];
    const int64_t shares = cut.shares_of_k;
    const int64_t stride = core::round_up(job.weight.columns, kGroupColumns);
    float* const sums = workspace_.floats(shares * job.rows * stride);
    const auto sums_of = [&](int64_t share, int64_t row) {
      return reinterpret_cast<std::byte*>(sums + (share * job.rows + row) * stride);
    };
    const auto multiply_share = [&](int64_t block, int64_t share, int64_t worker) {
      ProductJob partial = job;
      partial.epilogue = {{sums_of(share, 0), PLAIT_FP32, stride}};
      ProductTask task = task_of(job, cut, block);
      task.runs = {share * task.runs.end / shares, (share + 1) * task.runs.end / shares};
      multiply_task(partial, task, own[worker]);
    };
    const auto add_shares = [&](int64_t block, int64_t /*share*/, int64_t /*worker*/) {
      const auto [rows, columns, runs] = task_of(job, cut, block);
      const RowList& out = job.epilogue.out;
      const float* const bias = job.epilogue.bias;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        std::array<const std::byte*, kSlices> terms{};
        for (int64_t share = 0; share < shares; ++share) terms[share] = sums_of(share, row);
        level_.kernels.sum_ranks(
            {terms.data(), static_cast<int>(shares), PLAIT_FP32,
             out.data + out.offset_of(row) * core::size_of(out.dtype), out.dtype},
            columns, bias == nullptr ? nullptr : bias + columns.begin);
      }
    };
    context_.executor.for_each_then(cut.down * cut.across, shares, 1, workers_, multiply_share,
                                    add_shares);
  }

  std::span<const ProductJob> jobs_;
  const core::Context& context_;
  const Level& level_;
  core::Workspace workspace_;
  Cut* cuts_;
  int64_t tile_rows_, workers_;
  int64_t tasks_ = 0;
  int64_t floats_ = 0;  // of each worker's workspace
};

}  // namespace

int64_t product_workspace_floats(const WeightMatrix& weight, int64_t task_rows) {
  return level_for_products(PLAIT_FP32).products.workspace_floats(weight, task_rows);
}

void multiply_task(const ProductJob& job, const ProductTask& task, float* workspace) {
  const Level& level = level_for_products(job.x.dtype);
  const auto on_pairs = job.x.dtype == PLAIT_BF16 ? level.bf16_product.multiply : nullptr;
  if (on_pairs == nullptr || !on_pairs(job, task, workspace))
    level.products.multiply(job, task, workspace);
}

WeightMatrix columns_of(WeightMatrix weight, Range columns) {
  weight.data = weight.cell(columns.begin, 0);
  weight.columns = length(columns);
  if (Scales& scales = weight.scales; scales.data != nullptr) {
    scales.data +=
        columns.begin / (scales.is_packed ? kGroupColumns : scales.block_columns) * scales.stride;
    scales.skipped_columns = columns.begin % scales.block_columns;
  }
  return weight;
}

void multiply(std::span<const ProductJob> jobs, const core::Context& context) {
  const bool are_short =
      std::ranges::all_of(jobs, [](const ProductJob& job) { return job.rows <= kMostLinedUpRows; });
  if (jobs.size() > 1 && are_short && context.plan.block_columns == 0)
    return multiply_lined_up(jobs, context);
  if (!jobs.empty()) ProductLaunch(jobs, context).run();
}

void multiply_views(const core::View& x, const WeightMatrix& weight, const core::View& bias,
                    const core::View& out, const core::Context& context) {
  const int axes = x.rank() - 1;
  const bool is_transposed = x.count() > 0 && x.is_aligned() && x.flat_stride(0, axes) == 1 &&
                             x.flat_stride(axes, axes + 1) != 1 && x.strides[-1] != 0;
  Staging staging(out, axes, context.executor);
  const float* const offsets = staging.shared_vector(bias);
  Rows source = {x.data, x.dtype, is_transposed ? 1 : 0};
  Rows target;
  if (!is_transposed && x.count() > 0) staging.read(source, x);
  staging.write(target, out);
  staging.for_each_slab([&](int64_t rows) {
    const ProductJob job = {{source.data, source.dtype, source.token_stride},
                            rows,
                            weight,
                            {{target.data, target.dtype, target.token_stride}, offsets},
                            is_transposed ? x.strides[-1] : 0};
    multiply({&job, 1}, context);
    if (is_transposed) source = source.from(rows);
  });
}

}  // namespace plait::cpu
