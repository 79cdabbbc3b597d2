// `linear` and `grouped_linear`: each expert that has rows is a product of its own.
#include <cstring>
#include <vector>

#include "cpu/backend.h"
#include "cpu/expert_rows.h"
#include "cpu/product.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

// Rows are dealt to the experts this many at a time, so that memory does not grow with the batch.
constexpr int64_t kMostDealtRows = 1 << 15;

void multiply_experts(const core::LinearCall& call, const ExpertWeights& weights,
                      const core::Context& context) {
  core::Workspace workspace;
  const AdjacentRows x(call.x, context.executor);
  const AdjacentRows out(call.out, context.executor, false);
  const int64_t columns = call.out.shape[-1];
  const int64_t rows = call.out.count() / columns;
  float* const bias = call.bias ? workspace.floats(call.bias.count()) : nullptr;
  if (call.bias)
    copy_array(call.bias, core::dense_view(bias, PLAIT_FP32, call.bias.shape), context.executor);
  const auto offset_in = [](const core::View& view, int64_t row) {
    return (view.locate(row, view.rank() - 1) - view.data) / core::size_of(view.dtype);
  };
  const int64_t most = core::min(rows, kMostDealtRows);
  auto* const sources =
      reinterpret_cast<int64_t*>(workspace.bytes(2 * most * int64_t{sizeof(int64_t)}));
  int64_t* const targets = sources + most;
  // A bad expert must be found before any result is written.
  if (rows > most) require_experts(call, {most, rows});
  std::vector<ProductJob> jobs;
  for (int64_t first = 0; first < rows; first += most) {
    const ExpertRows dealt(call, core::up_to(first, most, rows));
    for (const int64_t row : dealt.of(-1))
      std::memset(out.view.locate(row, out.view.rank() - 1), 0,
                  columns * core::size_of(out.view.dtype));
    jobs.clear();
    for (int64_t expert = 0, done = 0; expert < dealt.experts(); ++expert) {
      const std::span<const int64_t> own = dealt.of(expert);
      if (own.empty()) continue;
      jobs.push_back({{x.view.data, x.view.dtype, 0, sources + done},
                      std::ssize(own),
                      weights.of(expert),
                      {{out.view.data, out.view.dtype, 0, targets + done},
                       bias == nullptr ? nullptr : bias + expert * columns}});
      for (const int64_t row : own) {
        sources[done] = offset_in(x.view, dealt.source_of(row));
        targets[done++] = offset_in(out.view, row);
      }
    }
    multiply(jobs, context);
  }
  if (out.view.data != call.out.data) copy_array(out.view, call.out, context.executor);
}

// A collective's tile may start inside a group. That group is then computed whole, and cut.
void multiply_tile(const core::LinearCall& call, const WeightMatrix& weight,
                   const core::Context& context) {
  const Range wanted = {call.first_row, call.first_row + call.out.shape[-1]};
  const Range head = {wanted.begin,
                      core::min(core::round_up(wanted.begin, kGroupColumns), wanted.end)};
  if (length(head) > 0) {
    const Range group = {head.begin / kGroupColumns * kGroupColumns, head.end};
    core::Workspace workspace;
    const core::View sums = core::dense_view(workspace.floats(call.out.shape[0] * length(group)),
                                             PLAIT_FP32, {call.out.shape[0], length(group)});
    multiply_views(call.x, columns_of(weight, group), {}, sums, context);
    copy_array(sums.part({head.begin - group.begin, length(group)}),
               call.out.part({0, length(head)}), context.executor);
  }
  if (head.end < wanted.end) {
    multiply_views(call.x, columns_of(weight, {head.end, wanted.end}), {},
                   call.out.part({length(head), length(wanted)}), context);
  }
}

}  // namespace

void linear(const core::LinearCall& call, const core::Context& context) {
  if (call.out.count() == 0) return;
  const ExpertWeights weights(call.weight, context.executor);
  if (call.experts) return multiply_experts(call, weights, context);
  if (call.out.shape[-1] < call.weight.codes.shape[1])
    return multiply_tile(call, weights.of(0), context);
  multiply_views(call.x, weights.of(0), call.bias ? call.bias.item(0) : call.bias, call.out,
                 context);
}

}  // namespace plait::cpu
