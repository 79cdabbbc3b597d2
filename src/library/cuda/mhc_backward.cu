// Launches the backward kernels.
#include "cuda/backend.h"
#include "cuda/elementwise.h"
#include "cuda/kernels/backward/fn.h"
#include "cuda/kernels/backward/gates.h"
#include "cuda/kernels/backward/streams.h"
#include "cuda/parameters.h"
#include "cuda/totals.h"

namespace plait::cuda {
namespace {

using core::Context;
using core::View;

Rows temporary_rows(const Extent& extent, int64_t streams, plait_dtype dtype, Queue& queue) {
  return {queue.bytes(extent.tokens * streams * extent.width * core::size_of(dtype)), dtype,
          streams * extent.width, extent.width};
}

Numbers transposed(Numbers numbers) {
  std::swap(numbers.i_stride, numbers.j_stride);
  return numbers;
}

// A core::BlendGradCall, staged.
struct Blend {
  Blend(const core::BlendGradCall& call, const View& out, Staging& staging, Staging& for_weights)
      : forward{.extent = extent_of(out),
                .y = staging.read_rows(call.y),
                .x = staging.read_rows(call.x),
                .out = {},
                .post = staging.read_numbers(call.post),
                .comb = staging.read_numbers(call.comb)},
        sources(call.x ? call.x.shape[-2] : 0),
        grad_out(staging.read_rows(call.grad_out)),
        grad_y(staging.write_rows(call.grad_y)),
        grad_x(staging.write_rows(call.grad_x)),
        grad_post(for_weights.write_numbers(call.grad_post)),
        grad_comb(for_weights.write_numbers(call.grad_comb)),
        is_static(call.is_static) {}

  PostJob forward;
  int64_t sources;
  Rows grad_out, grad_y, grad_x;
  Numbers grad_post, grad_comb;
  bool is_static;
};

// The inputs' gradients are the forward maps with transposed weights, and the weights' are dots.
void launch_blend_in_parts(const Blend& blend, Queue& queue) {
  const PostJob& forward = blend.forward;
  const Extent& extent = forward.extent;
  if (blend.grad_y) launch_mix({extent, blend.grad_out, blend.grad_y, forward.post}, queue);
  if (blend.grad_x) {
    PostJob back = {extent, {}, blend.grad_out, blend.grad_x, {}, transposed(forward.comb)};
    if (blend.sources != extent.streams) {  // a mix
      back = {extent, blend.grad_out, {}, blend.grad_x, forward.comb, {}};
      back.extent.streams = blend.sources;
    }
    launch_post(back, queue);
  }
  add_up(Dots{extent, blend.grad_out, forward.y, 1, blend.is_static}, transposed(blend.grad_post),
         queue);
  if (extent.streams == 1) {  // the kernel takes four of the first operand's streams at a time
    const Extent of_x = {extent.tokens, blend.sources, extent.width, extent.true_width};
    add_up(Dots{of_x, forward.x, blend.grad_out, 1, blend.is_static}, transposed(blend.grad_comb),
           queue);
  } else {
    add_up(Dots{extent, blend.grad_out, forward.x, blend.sources, blend.is_static}, blend.grad_comb,
           queue);
  }
}

// `post`, if given, is what the gradient then goes back through.
void launch_four_streams(StreamsGradJob job, const Blend* post, Queue& queue) {
  const int64_t tokens = job.extent.tokens;
  const int64_t chunks = core::divide_up(job.extent.width, kChunk);
  job.block_sets = block_sets_for(tokens, chunks, queue.gpu().multiprocessors);
  if (post != nullptr) {
    job.post = post->forward;
    job.grad_y = post->grad_y;
    job.grad_x = post->grad_x;
    job.dots = queue.floats(tokens * chunks * kPostEntries);
  }
  core::with_type((post != nullptr ? job.post.x : job.x).dtype, [&]<class T>() {
    queue.launch(four_streams_backward_kernel<T>,
                 {job.block_sets * chunks, sizeof(StreamsGradShared)}, job);
  });
  if (post == nullptr) return;
  Terms terms = {job.dots, tokens, chunks, 4, 1, chunks * kPostEntries, kPostEntries, 1};
  add_up(terms, post->grad_post, queue);
  terms.data += 4;
  terms.columns = terms.row_stride = 4;
  add_up(terms, post->grad_comb, queue);
}

void launch_streams(StreamsGradJob job, Blend* post, Queue& queue) {
  const Extent& extent = job.extent;
  if (extent.streams == kGroupStreams && job.fn) {
    launch_four_streams(job, post, queue);
    return;
  }
  if (post != nullptr) job.grad_x = temporary_rows(extent, extent.streams, job.x.dtype, queue);
  core::with_type(job.x.dtype, [&]<class T>() {
    queue.launch(streams_backward_kernel<T>,
                 grid_for(extent.tokens * extent.streams * extent.width / kPack), job);
  });
  if (post == nullptr) return;
  post->grad_out = job.grad_x;
  launch_blend_in_parts(*post, queue);
}

// One thread for each token, in small blocks so that they spread out, and with a bounded workspace.
Grid sinkhorn_grid(const Extent& extent, const core::Variant& variant, float*& workspace,
                   Queue& queue) {
  const int64_t block_floats = kWarp * workspace_floats(extent.streams, variant);
  const int64_t most_blocks = std::max<int64_t>((16 << 20) / block_floats, 1);
  const int64_t blocks = core::min(core::divide_up(extent.tokens, kWarp), most_blocks);
  workspace = queue.floats(blocks * block_floats);
  return {.blocks = blocks, .threads = kWarp};
}

// Returns the gradient of the mix, before the norm.
Rows launch_norm(NormGradJob job, const Numbers& grad_weight, Queue& queue) {
  const Extent& extent = job.extent;
  const bool is_normalised = job.norm.weight && job.grad_u;
  if (is_normalised) {
    job.grad_mix = temporary_rows(extent, 1, PLAIT_FP32, queue);
    if (grad_weight) job.weight_terms = temporary_rows(extent, 1, PLAIT_FP32, queue);
    core::with_type(job.x.dtype, [&]<class T>() {
      queue.launch(extent.streams == 4 ? norm_backward_kernel<T, 4> : norm_backward_kernel<T, 0>,
                   {extent.tokens, sizeof(NormGradShared)}, job);
    });
  }
  add_up(Terms{job.weight_terms.at<float>(0, 0, 0), 1, is_normalised ? extent.tokens : 0,
               extent.true_width, 1, 0, extent.width, 1},
         grad_weight, queue);
  return is_normalised ? job.grad_mix : job.grad_u;
}

TokenTerms launch_gates(GatesGradJob job, const Numbers& grad_base, const Numbers& grad_scale,
                        Queue& queue) {
  const int64_t tokens = job.extent.tokens;
  const int64_t n = job.extent.streams;
  const int logits = job.gates.logits;
  job.terms = {nullptr, logits, static_cast<int>(n)};
  job.terms.data = queue.floats(tokens * job.terms.stride());
  job.parameter_terms = queue.floats(tokens * (logits + 3));
  const Grid grid = sinkhorn_grid(job.extent, job.gates.variant, job.workspace, queue);
  queue.launch(n == 4 ? gates_backward_kernel<4> : gates_backward_kernel<0>, grid, job);
  Terms terms = {job.parameter_terms, 1, tokens, logits, 1, 0, logits + 3, 1};
  add_up(terms, grad_base, queue);
  terms.data += logits;
  terms.rows = core::part_of(logits - 1, n) + 1;
  add_up(terms, grad_scale, queue);
  return job.terms;
}

void launch_fn(FnGradJob job, const Numbers& grad_fn, Queue& queue) {
  // Enough slices to fill a large GPU once, and none so long that the cores' truncation adds up.
  constexpr int64_t kWantedWarps = 1024;
  const Extent& extent = job.extent;
  const int64_t even =
      core::divide_up(extent.tokens, std::max<int64_t>(kWantedWarps / warps_per_slice(job), 1));
  job.slice_tokens = core::round_up(std::clamp<int64_t>(even, 64, 4096), kStepTokens);
  job.slices = core::divide_up(extent.tokens, job.slice_tokens);
  const int64_t row = extent.streams * extent.width;
  job.sums = queue.floats(job.slices * job.terms.logits * row);
  core::with_type(job.x.dtype, [&]<class T>() {
    queue.launch(fn_backward_kernel<T>,
                 {core::divide_up(job.slices * warps_per_slice(job), kWarps)}, job);
  });
  add_up(Terms{job.sums, job.terms.logits, job.slices, extent.streams, extent.true_width, row,
               job.terms.logits * row, extent.width},
         grad_fn, queue);
}

}  // namespace

void blend_backward(const core::BlendGradCall& call, const Context& context) {
  Queue queue(call.grad_out.device, context);
  Staging staging(queue, call.grad_out.rank() - 2);
  Staging shared(queue, 0);
  const Blend blend(call, call.grad_out, staging, call.is_static ? shared : staging);
  const PostJob& forward = blend.forward;
  if (forward.y && forward.x && forward.extent.streams == kGroupStreams &&
      forward.extent.width > 0) {
    StreamsGradJob job;
    job.extent = forward.extent;
    job.grad_out = blend.grad_out;
    launch_four_streams(job, &blend, queue);
  } else {
    launch_blend_in_parts(blend, queue);
  }
  staging.finish();
  shared.finish();
}

void pre_backward(const core::BlendGradCall* first, const core::PreGradCall& call,
                  const Context& context) {
  const core::PreCall& inputs = call.forward;
  Queue queue(inputs.x.device, context);
  Staging staging(queue, inputs.x.rank() - 2);
  Staging shared(queue, 0);
  const Extent extent = extent_of(inputs.x);
  const Rows x = staging.read_rows(inputs.x);
  GatesGradJob gates;
  gates.extent = extent;
  gates.gates = stage_gates(inputs, queue);
  gates.saved = staging.read_numbers(inputs.saved);
  gates.grad_pre = staging.read_numbers(call.grad_pre);
  gates.grad_post = staging.read_numbers(call.grad_post);
  gates.grad_comb = staging.read_numbers(call.grad_comb);

  const Rows grad_mix = launch_norm({extent,
                                     x,
                                     staging.read_rows(call.grad_u),
                                     gates.gates,
                                     gates.saved,
                                     stage_norm(inputs.norm, queue),
                                     {},
                                     {}},
                                    shared.write_numbers(call.grad_norm_weight), queue);
  if (grad_mix && inputs.fn) {
    gates.mix_dots = fp32_numbers(queue.floats(extent.tokens * extent.streams), extent.streams);
    add_up(Dots{extent, x, grad_mix, 1}, transposed(gates.mix_dots), queue);
  }
  const TokenTerms terms = launch_gates(gates, shared.write_numbers(call.grad_base),
                                        shared.write_numbers(call.grad_scale), queue);
  if (call.grad_fn) {
    Staging by_row(queue, 1);
    launch_fn({extent, x, terms}, by_row.write_numbers(by_stream(call.grad_fn, extent)), queue);
    by_row.finish();
  }
  if (first != nullptr || call.grad_x) {
    StreamsGradJob job = {extent, {},       terms,
                          x,      grad_mix, stage_fn(inputs.fn, extent, queue),
                          {},     {},       staging.write_rows(call.grad_x)};
    std::optional<Blend> post;
    if (first != nullptr) job.grad_out = post.emplace(*first, inputs.x, staging, staging).grad_out;
    launch_streams(job, post ? &*post : nullptr, queue);
  }
  staging.finish();
  shared.finish();
}

void sinkhorn_backward(const core::SinkhornGradCall& call, const Context& context) {
  Queue queue(call.logits.device, context);
  Staging staging(queue, call.logits.rank() - 2);
  const Extent extent = extent_of(call.logits);
  SinkhornGradJob job = {
      {extent.tokens, extent.streams, call.variant, staging.read_numbers(call.logits), {}},
      staging.read_numbers(call.grad_comb),
      staging.write_numbers(call.grad_logits)};
  const Grid grid = sinkhorn_grid(extent, call.variant, job.workspace, queue);
  queue.launch(extent.streams == 4 ? sinkhorn_backward_kernel<4> : sinkhorn_backward_kernel<0>,
               grid, job);
  staging.finish();
}

}  // namespace plait::cuda
