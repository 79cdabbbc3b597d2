#include "cuda/totals.h"

#include "cuda/kernels/backward/totals.h"

namespace plait::cuda {

void add_up(Terms terms, const Numbers& to, Queue& queue) {
  if (!to) return;
  const int64_t entries = terms.rows * terms.columns;
  while (terms.terms > kFanIn) {
    const int64_t batches = core::divide_up(terms.terms, kFanIn);
    float* const fewer = queue.floats(terms.groups * batches * entries);
    const Numbers round = {reinterpret_cast<std::byte*>(fewer), PLAIT_FP32, entries, terms.columns,
                           1};
    queue.launch(total_kernel<float>, grid_for(terms.groups * batches * entries),
                 TotalJob{terms, batches, round});
    terms = {fewer,         terms.groups,      batches, terms.rows,
             terms.columns, batches * entries, entries, terms.columns};
  }
  core::with_type(to.dtype, [&]<class T>() {
    queue.launch(total_kernel<T>, grid_for(terms.groups * entries), TotalJob{terms, 1, to});
  });
}

void add_up(const Dots& dots, const Numbers& to, Queue& queue) {
  if (!to) return;
  const int64_t n = dots.extent.streams;
  const int64_t entries = dots.b_streams * n;
  DotsJob job = {dots, dots.is_static ? 1 : dots.extent.tokens, 0, 0, 0, nullptr};
  core::with_type(dots.a_rows.dtype, [&]<class T>() {
    job.group_packs = dots.extent.width / kColumnsOf<T> * (dots.is_static ? dots.extent.tokens : 1);
    // Segments grow where their sums would otherwise outweigh the data.
    job.segment_packs = std::max<int64_t>(8 * kWarp, n);
    job.segments = core::divide_up(job.group_packs, job.segment_packs);
    job.sums = queue.floats(job.groups * job.segments * entries);
    queue.launch(dots_kernel<T>,
                 grid_for(job.groups * job.segments * job.warps_per_segment() * kWarp), job);
  });
  add_up(Terms{job.sums, job.groups, job.segments, dots.b_streams, n, job.segments * entries,
               entries, n},
         to, queue);
}

}  // namespace plait::cuda
