// Launches the matmul: stages odd operands, cuts K into chunks, and chooses a kernel.
#include "cuda/matmul.h"

#include "cuda/backend.h"
#include "cuda/kernels/matmul/add_chunks.h"
#include "cuda/kernels/matmul/general.h"
#include "cuda/staging.h"

namespace plait::cuda {
namespace {

using core::View;

// It shapes the tree of sums, so it may follow N and K but never M. A narrow result has few tiles,
// and needs short chunks to fill the GPU. A wide one is fastest with a single chunk.
int64_t chunk_for(int64_t columns, int64_t depth) {
  if (columns > 1024) return 32768;
  return depth <= 1024 ? 1024 : 512;
}

// `view` is [..., K].
Operand stage_operand(const View& view, Queue& queue) {
  const int axes = view.rank() - 1;
  const int64_t lines = view.shape.first(axes).product();
  const int64_t depth = view.shape[-1];
  const int64_t unit = 16 / core::size_of(view.dtype);
  // The stride of an axis that has one element is ours to choose.
  const auto usable = [&](int64_t count, int64_t stride, int64_t length) -> int64_t {
    if (count == 1) return core::round_up(length, unit);
    return stride >= length && stride % unit == 0 && stride < int64_t{1} << 38 ? stride : 0;
  };
  const std::optional<int64_t> line_stride = view.flat_stride(0, axes);
  if (line_stride && reinterpret_cast<uintptr_t>(view.data) % 16 == 0) {
    if (const int64_t stride = usable(lines, *line_stride, depth);
        stride != 0 && view.flat_stride(axes, axes + 1) == 1) {
      return {view.data, lines, stride, true};
    }
    if (const int64_t stride = usable(depth, view.strides[-1], lines);
        stride != 0 && *line_stride == 1) {
      return {view.data, lines, stride, false};
    }
  }
  const Rows copy = Staging(queue, axes).copy_rows(view);
  return {copy.data, lines, core::round_up(depth, kPack), true};
}

template <class Shape>
void launch_general(MatmulJob& job, plait_dtype dtype, Queue& queue) {
  const int64_t tiles = job.tiles(Shape::kSide, Shape::kSide);
  share_out(job, Shape::kSide, Shape::kSide, queue);
  core::with_type(dtype, [&]<class T>() {
    queue.launch(general_matmul_kernel<T, Shape>,
                 {tiles * job.shares, sizeof(GeneralShared<T, Shape>)}, job);
  });
}

void launch_products(MatmulJob& job, plait_dtype dtype, Queue& queue) {
  if (launch_on_hopper(job, dtype, queue)) return;
  constexpr int kSide = LargeGeneralShape::kSide;
  const bool is_small = core::min(job.a.lines, job.b.lines) <= kSide / 2 ||
                        4 * job.tiles(kSide, kSide) * job.chunks() <= queue.gpu().multiprocessors;
  if (const int64_t asked = queue.context().plan.block_columns;
      asked > 0 ? asked < kSide : is_small) {
    launch_general<SmallGeneralShape>(job, dtype, queue);
  } else {
    launch_general<LargeGeneralShape>(job, dtype, queue);
  }
}

}  // namespace

void share_out(MatmulJob& job, int rows, int columns, Queue& queue) {
  const core::Context& context = queue.context();
  const int64_t multiprocessors = queue.gpu().multiprocessors;
  const int64_t tiles = job.tiles(rows, columns);
  // With this many tiles a split could only cost memory.
  const int64_t split_k = tiles >= 4 * multiprocessors ? 1 : context.plan.split_k;
  job.shares =
      std::clamp<int64_t>(core::knob_or(split_k, multiprocessors / tiles), 1, job.chunks());
  context.record(&core::Plan::block_columns, columns);
  context.record(&core::Plan::split_k, job.shares);
  if (job.shares > 1) job.partial = queue.floats(job.chunks() * job.a.lines * job.padded_columns());
}

void matmul(const core::MatmulCall& call, const core::Context& context) {
  if (call.out.count() == 0) return;
  Queue queue(call.out.device, context);
  Staging staging(queue, call.out.rank() - 1);
  const int64_t depth = call.b.shape[0];
  const int64_t columns = call.b.shape[1];
  MatmulJob job = {.a = {nullptr, call.out.count() / columns, 0, true},
                   .b = {nullptr, columns, 0, true},
                   .depth = depth,
                   .chunk = chunk_for(std::max(columns, call.whole_columns), depth),
                   .shares = 1,
                   .bias = Staging(queue, 0).read_numbers(call.bias),
                   .out = staging.write_numbers(call.out),
                   .has_aligned_out = false};
  job.has_aligned_out =
      job.out.i_stride == 1 && reinterpret_cast<uintptr_t>(job.out.data) % 16 == 0 &&
      (job.a.lines == 1 || job.out.token_stride * core::size_of(job.out.dtype) % 16 == 0);
  if (depth > 0) {
    job.a = stage_operand(call.a, queue);
    job.b = stage_operand(call.b.transposed(), queue);
    launch_products(job, call.a.dtype, queue);
  }
  if (job.partial != nullptr || depth == 0) {
    // Small blocks, as there are few results and each is a long sum.
    constexpr int kBlock = 2 * kWarp;
    const int64_t blocks = core::divide_up(job.a.lines * job.padded_columns(), kBlock);
    queue.launch(job.chunks() > 32 ? add_chunks_kernel<64> : add_chunks_kernel<32>,
                 {core::min(blocks, 1 << 30), 0, Start::kEarly, kBlock}, job);
  }
  staging.finish();
}

}  // namespace plait::cuda
