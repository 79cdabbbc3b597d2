// What the launchers of the forward and backward kernels share.
#pragma once

#include "core/memory.h"
#include "core/view.h"
#include "cpu/plan.h"

namespace plait::cpu {

using core::WorkerWorkspace;

// Renumbers tasks so that those that run at once lie far apart. Threads that meet on a fresh huge
// page would each clear 2 MiB for it, and all but one in vain.
inline int64_t spread(int64_t task, int64_t tasks, int64_t workers) {
  return core::share_of(tasks, workers, task % workers).begin + task / workers;
}

// Calls body(tokens, columns, workspace) on rectangles that cover the work, cut between tokens or
// at multiples of `piece` columns.
template <class Body>
void for_each_rectangle(int64_t tokens, int64_t width, int64_t piece, int64_t bytes,
                        int64_t workspace_floats, const core::Context& context, const Body& body) {
  const int64_t pieces = core::divide_up(width, piece);
  const Split split = split_evenly(tokens * pieces, bytes, context);
  const WorkerWorkspace workspace(split.workers, workspace_floats);
  context.executor.for_each(split.tasks, split.workers, [&](int64_t task, int64_t worker) {
    for (Range left =
             core::share_of(tokens * pieces, split.tasks, spread(task, split.tasks, split.workers));
         length(left) > 0;) {
      const int64_t token = left.begin / pieces;
      const Range across = core::up_to(left.begin % pieces, length(left), pieces);
      const int64_t down = length(across) == pieces ? length(left) / pieces : 1;
      body(Range{token, token + down},
           Range{across.begin * piece, core::min(across.end * piece, width)}, workspace[worker]);
      left.begin += down * length(across);
    }
  });
}

// Calls body(share, workspace) on shares of [0, count), cut at multiples of `unit`.
template <class Body>
void for_each_share(int64_t count, int64_t unit, int64_t bytes, int64_t workspace_floats,
                    const core::Context& context, const Body& body) {
  for_each_rectangle(1, count, unit, bytes, workspace_floats, context,
                     [&](Range, Range share, float* workspace) { body(share, workspace); });
}

inline int64_t bytes_of(const core::View& view) {
  return view ? view.count() * core::size_of(view.dtype) : 0;
}

// Calls body(tokens, workspace) on shares of Sinkhorn's work, cut between whole vectors of tokens.
template <class Body>
void for_each_sinkhorn_share(const SinkhornJob& job, int64_t tokens, int64_t workspace_floats,
                             const core::Context& context, const Body& body) {
  const int64_t bytes = job.streams * job.streams * 8 * job.variant.iterations;
  for_each_share(tokens, 16, core::min(tokens, 1 << 20) * bytes, workspace_floats, context, body);
}

}  // namespace plait::cpu
