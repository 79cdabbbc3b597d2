// Launches the matmul: stages odd operands, borrows workspace, and shares out the blocks.
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/matmul_plan.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

using core::View;

// `view` is [..., K]. The kernels read it where it lies if one of its two axes is adjacent.
std::optional<Operand> operand_of(const View& view) {
  const int axes = view.rank() - 1;
  const std::optional<int64_t> line_stride = view.flat_stride(0, axes);
  if (view.count() == 0) return Operand{view.data, 0, true};
  if (!line_stride || !view.is_aligned()) return std::nullopt;
  if (view.flat_stride(axes, axes + 1) == 1) return Operand{view.data, *line_stride, true};
  if (*line_stride == 1) return Operand{view.data, view.strides[-1], false};
  return std::nullopt;
}

class Launch {
 public:
  Launch(const MatmulJob& job, int64_t rows, int64_t columns, const core::Context& context)
      : job_(job),
        rows_(rows),
        columns_(columns),
        executor_(context.executor),
        kernel_(product_kernels(job.dtype).matmul[core::index_of(job.dtype)]),
        chunks_(core::divide_up(job.depth, kernel_.chunk)),
        plan_(plan_matmul(job, rows, columns, kernel_, context)),
        blocks_(plan_.row_blocks * plan_.column_blocks) {}

  void run(int64_t slices) const {
    if (chunks_ == 0) return run_empty();
    const bool is_gemv = rows_ == 1 && job_.b.is_along_k && kernel_.has_row_kernel;
    if (slices > 1) return is_gemv ? run_sliced_row(slices) : run_sliced(slices);
    plan_.shares > 1 ? run_split() : run_whole();
  }

 private:
  // Neighbours in this order share their rows of a.
  [[nodiscard]] Block block_of(int64_t index, Range chunks) const {
    return {core::share_of(rows_, plan_.row_blocks, index / plan_.column_blocks, kernel_.tile_rows),
            core::share_of(columns_, plan_.column_blocks, index % plan_.column_blocks, kPanelUnit),
            chunks};
  }

  void run_empty() const {
    core::Workspace workspace;
    const int64_t floats = core::round_up(columns_, kPanelUnit);
    float* const zeros = workspace.floats(floats);
    std::fill_n(zeros, floats, 0.0F);
    kernel_.add_chunks(job_, {0, rows_}, {0, columns_}, {zeros, 0, 0}, 1, true);
  }

  // Calls body(block, sums, workspace) for each block, with `chunks`.
  void for_each_block(int64_t chunks, const auto& body) const {
    const int64_t stride = plan_.block_columns + 16;
    const WorkerWorkspace workspace(plan_.workers,
                                    kernel_.workspace_floats + block_of(0, {}).rows.end * stride);
    executor_.for_each(blocks_, plan_.workers, [&](int64_t task, int64_t worker) {
      const bool is_shallow = job_.depth <= kMostShallowDepth;
      body(block_of(is_shallow ? spread(task, blocks_, core::min(plan_.workers, blocks_)) : task,
                    {0, chunks}),
           Sums{workspace[worker] + kernel_.workspace_floats, stride, 0}, workspace[worker]);
    });
  }

  void run_whole() const {
    for_each_block(chunks_,
                   [&](const auto&... arguments) { kernel_.multiply(job_, arguments...); });
  }

  void run_sliced_row(int64_t slices) const {
    const WorkerWorkspace workspace(plan_.workers, job_.depth + slices * kSpareSliceFloats);
    executor_.for_each(plan_.workers, plan_.workers, [&](int64_t task, int64_t worker) {
      kernel_.multiply_sliced_row(job_, core::share_of(columns_, plan_.workers, task, kPanelUnit),
                                  slices, workspace[worker]);
    });
  }

  // Each slice is a product of its own. A block's are added while they are still in cache.
  void run_sliced(int64_t slices) const {
    core::Workspace shared;
    std::vector<MatmulJob> jobs(slices, job_);
    const int64_t depth = job_.depth / slices;
    for (int64_t slice = 0; slice < slices; ++slice) {
      MatmulJob& job = jobs[slice];
      job.depth = depth;
      for (Operand* const operand : {&job.a, &job.b}) {
        operand->data +=
            slice * depth * (operand->is_along_k ? 1 : operand->stride) * core::size_of(job.dtype);
      }
      if (slice > 0) job.out = {shared.bytes(rows_ * columns_ * 4), PLAIT_FP32, columns_};
    }
    for_each_block(core::divide_up(depth, kernel_.chunk),
                   [&](const Block& block, const auto&... memory) {
                     for (const MatmulJob& job : jobs) kernel_.multiply(job, block, memory...);
                     for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
                       std::array<const std::byte*, core::kMostSlices> terms;
                       for (int64_t slice = 0; slice < slices; ++slice)
                         terms[slice] = jobs[slice].out.at<std::byte>(4 * row);
                       kernels().sum_ranks({terms.data(), static_cast<int>(slices), PLAIT_FP32,
                                            job_.out.at<std::byte>(4 * row), PLAIT_FP32},
                                           block.columns, nullptr);
                     }
                   });
  }

  // After the first round, the first slot holds the total so far.
  void run_split() const {
    const int64_t stride = core::round_up(columns_, kPanelUnit);
    const int64_t slot = rows_ * stride;
    const int64_t slots = core::min(chunks_, kMostSplitFloats / slot);
    core::Workspace shared;
    float* const partial = shared.floats(slots * slot);
    const WorkerWorkspace workspace(plan_.workers, kernel_.workspace_floats);
    const auto sums_at = [&](const Block& block, int64_t first_slot) {
      return Sums{partial + first_slot * slot + block.rows.begin * stride + block.columns.begin,
                  stride, slot};
    };
    for (int64_t done = 0; done < chunks_;) {
      const int64_t kept = done > 0 ? 1 : 0;
      const int64_t count = core::min(chunks_ - done, slots - kept);
      const int64_t shares = core::min(plan_.shares, count);
      const auto multiply = [&](int64_t index, int64_t part, int64_t worker) {
        const Range share = core::share_of(count, shares, part);
        const Block block = block_of(index, {done + share.begin, done + share.end});
        kernel_.multiply(job_, block, sums_at(block, kept + share.begin), workspace[worker]);
      };
      const int64_t adders =
          std::clamp<int64_t>(workers_for(4 * count * slot * 4, executor_) / blocks_, 1,
                              core::min(shares, core::Meeting::kMostShares));
      const auto add = [&](int64_t index, int64_t share, int64_t /*worker*/) {
        Block block = block_of(index, {});
        const bool is_tall = length(block.rows) >= adders;
        Range& cut = is_tall ? block.rows : block.columns;
        const Range own = core::share_of(length(cut), adders, share, is_tall ? 1 : kPanelUnit);
        cut = {cut.begin + own.begin, cut.begin + own.end};
        kernel_.add_chunks(job_, block.rows, block.columns, sums_at(block, 0), kept + count,
                           done + count == chunks_);
      };
      executor_.for_each_then(blocks_, shares, adders, plan_.workers, multiply, add);
      done += count;
    }
  }

  const MatmulJob& job_;
  int64_t rows_, columns_;
  const core::Executor& executor_;
  const MatmulKernels& kernel_;
  int64_t chunks_;
  MatmulPlan plan_;
  int64_t blocks_;
};

// With `b` in place of the call's own.
void multiply_rows(const core::MatmulCall& call, const Operand& b, const core::Context& context) {
  Staging staging(call.out, call.out.rank() - 1, context.executor);
  MatmulJob job = {call.a.dtype, {}, b, call.b.shape[0], staging.shared_vector(call.bias), {}};
  const std::optional<Operand> a = operand_of(call.a);
  Rows staged{};
  if (!a) staging.read(staged, call.a);
  staging.write(job.out, call.out);
  int64_t done = 0;
  staging.for_each_slab([&](int64_t rows) {
    job.a = a.value_or(Operand{staged.data, staged.token_stride, true});
    if (a && job.depth > 0)
      job.a.data += done * (a->is_along_k ? a->stride : 1) * core::size_of(job.dtype);
    Launch(job, rows, call.b.shape[1], context).run(call.slices);
    done += rows;
  });
}

// A product with one column would leave all lanes but one idle. Its transpose has the same bits.
std::optional<core::MatmulCall> as_one_row(const core::MatmulCall& call) {
  const int axes = call.a.rank() - 1;
  const int64_t rows = call.out.count();
  if (call.b.shape[1] != 1 || rows == 1 || call.bias || call.slices > 1) return std::nullopt;
  const auto a_stride = call.a.flat_stride(0, axes);
  const auto out_stride = call.out.flat_stride(0, axes);
  const MatmulKernels& kernel = product_kernels(call.a.dtype).matmul[core::index_of(call.a.dtype)];
  if (!a_stride || !out_stride || !kernel.has_row_kernel) return std::nullopt;
  core::MatmulCall turned = call;
  turned.a = call.b.transposed();
  turned.b = {call.a.name,
              call.a.data,
              call.a.dtype,
              {call.b.shape[0], rows},
              {call.a.strides[-1], *a_stride}};
  turned.out = {call.out.name, call.out.data, call.out.dtype, {1, rows}, {0, *out_stride}};
  return turned;
}

// A collective's tile may start inside a panel. The rest of that panel then goes first, by itself.
void multiply_panels(const core::MatmulCall& call, const core::Context& context) {
  const int64_t columns = call.b.shape[1];
  const int64_t head = core::min((kPanelUnit - call.b.panel_offset) % kPanelUnit, columns);
  for (const Range some : {Range{0, head}, Range{head, columns}}) {
    if (length(some) == 0) continue;
    const View b = call.b.part(some);
    multiply_rows({call.a, b, call.bias.part(some), call.out.part(some), 0, call.slices},
                  {b.data, b.strides[0], false, b.panel_stride}, context);
  }
}

}  // namespace

void matmul(const core::MatmulCall& given, const core::Context& context) {
  if (given.out.count() == 0) return;
  if (given.b.panel_stride != 0) return multiply_panels(given, context);
  const std::optional<core::MatmulCall> turned = as_one_row(given);
  const core::MatmulCall& call = turned ? *turned : given;
  if (const std::optional<Operand> b = operand_of(call.b.transposed()))
    return multiply_rows(call, *b, context);
  // Any other b is copied, a few blocks' columns at a time.
  const int64_t depth = call.b.shape[0];
  const int64_t width = core::min(kMostBlockColumns * context.executor.threads(), call.b.shape[1]);
  core::Workspace workspace;
  std::byte* const copy = workspace.bytes(width * depth * core::size_of(call.b.dtype));
  for (int64_t first = 0; first < call.b.shape[1]; first += width) {
    const Range columns = core::up_to(first, width, call.b.shape[1]);
    const View b = call.b.part(columns);
    copy_array(b.transposed(), core::dense_view(copy, b.dtype, {length(columns), depth}),
               context.executor);
    multiply_rows({call.a, b, call.bias.part(columns), call.out.part(columns), 0, call.slices},
                  {copy, depth, true}, context);
  }
}

}  // namespace plait::cpu
