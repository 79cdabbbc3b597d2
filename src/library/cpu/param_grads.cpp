#include "cpu/param_grads.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

// outer_sum reads a little past its factors.
constexpr int64_t kSlack = 16;

Rows rows_in(core::Workspace& workspace, int64_t rows, int64_t stride, int64_t stream_stride) {
  float* const memory = workspace.floats(rows * stride + kSlack);
  std::fill_n(memory + rows * stride, kSlack, 0.0F);
  return {reinterpret_cast<std::byte*>(memory), PLAIT_FP32, stride, stream_stride};
}

bool can_hold_totals(const core::View& view, int64_t width) {
  return view.dtype == PLAIT_FP32 && view.is_aligned() && view.strides[1] == 1 && width % 32 == 0;
}

}  // namespace

ParamGrads::ParamGrads(const core::PreGradCall& call, int64_t slab, core::Workspace& workspace,
                       PreGradJob& job)
    : call_(call), job_(job), base_(job.forward.logits), scale_(job.forward.logits) {
  const int64_t logits = job.forward.logits;
  const int64_t width = job.forward.mix.width;
  const int64_t padded = core::round_up(width, 32);
  job.fn_terms = rows_in(workspace, slab, logits, 0);
  job.gate_terms = rows_in(workspace, slab, 2 * logits, logits);
  if (const core::View& to = call.grad_fn) {
    const Rows total =
        can_hold_totals(to, width)
            ? Rows{to.data, PLAIT_FP32, to.strides[0], width}
            : rows_in(workspace, logits, job.forward.mix.streams * padded + 16, padded);
    fn_ = {job.fn_terms, {}, total, logits};
    for (int64_t row = 0; row < logits && slab == 0; ++row)
      std::fill_n(total.at(row), job.forward.mix.streams * total.stream_stride, 0.0F);
  }
  if (call.grad_norm_weight) {
    if (call.grad_u) job.norm_terms = {workspace.bytes(slab * width * 4), PLAIT_FP32, width, 0};
    norm_weight_ = {rows_in(workspace, 1, 0, 0), job.norm_terms, rows_in(workspace, 1, padded, 0),
                    1};
    *norm_weight_.factors.at(0) = 1;
    std::fill_n(norm_weight_.total.at(0), padded, 0.0F);
  }
}

void ParamGrads::add_gate_terms(int64_t tokens, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    double base = base_[row];
    double scale = scale_[row];
    for (int64_t token = 0; token < tokens; ++token) {
      base += job_.gate_terms.at(token, 0)[row];
      scale += job_.gate_terms.at(token, 1)[row];
    }
    base_[row] = base;
    scale_[row] = scale;
  }
}

void ParamGrads::add(int64_t tokens, const core::Context& context) {
  const MixJob& mix = job_.forward.mix;
  fn_.values = mix.x;
  const int64_t fn_streams = call_.grad_fn ? mix.streams : 0;
  const int64_t streams = fn_streams + (norm_weight_.values.data != nullptr ? 1 : 0);
  // Narrower strips, where wide ones would leave threads idle.
  const int64_t strip = std::clamp<int64_t>(
      streams * mix.width / (2 * context.executor.threads()) / 64 * 64, 64, kStrip);
  const int64_t strips = core::divide_up(mix.width, strip);
  const int64_t workers =
      workers_for(tokens * streams * mix.width * (fn_.rows + 4), context.executor);
  const Kernels& kernel = kernels();
  const WorkerWorkspace workspace(workers, kernel.panel_floats(kTokenChunk, strip));
  const int64_t tasks = std::max<int64_t>(streams * strips, 1);
  context.executor.for_each(tasks, workers, [&](int64_t task, int64_t worker) {
    add_gate_terms(tokens, core::share_of(job_.forward.logits, tasks, task));
    if (streams * strips == 0) return;
    const bool is_fn = task / strips < fn_streams;
    kernel.outer_sum(is_fn ? fn_ : norm_weight_, tokens, is_fn ? task / strips : 0,
                     core::up_to(task % strips * strip, strip, mix.width), workspace[worker]);
  });
  fn_.adds = norm_weight_.adds = true;
}

void ParamGrads::store(const core::Executor& executor) {
  const MixJob& mix = job_.forward.mix;
  if (core::View to = call_.grad_fn; to && to.data != fn_.total.data) {
    to.shape = {fn_.rows, mix.streams, mix.width};
    to.strides = {to.strides[0], mix.width * to.strides[1], to.strides[1]};
    const Rows& total = fn_.total;
    copy_array(
        {nullptr, total.data, PLAIT_FP32, to.shape, {total.token_stride, total.stream_stride, 1}},
        to, executor);
  }
  if (const core::View& to = call_.grad_norm_weight) {
    copy_array(core::dense_view(norm_weight_.total.data, PLAIT_FP32, to.shape), to, executor);
  }
  store_totals(base_, call_.grad_base, executor);
  std::vector<double> parts(3);
  for (int64_t row = 0; row < job_.forward.logits; ++row)
    parts[part_of(row, mix.streams)] += scale_[row];
  store_totals(parts, call_.grad_scale, executor);
}

}  // namespace plait::cpu
