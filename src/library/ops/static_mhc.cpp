// The static operators are the dynamic ones' mixing, with one set of weights for every token.

#include "ops/operands.h"

using namespace plait;
using namespace plait::ops;

namespace {

// Reads [B*N, ...] or [B, ...] arrays as tokens of [N, width] or [width]. The trailing axes that
// are contiguous in all of them merge into one long row.
class Layout {
 public:
  Layout(const View& in, const View& out, int64_t batch, const View& grad_in = {})
      : merged_from_(in.rank()) {
    const auto merges = [&](const View& view) {
      return !view || view.flat_stride(merged_from_ - 1, view.rank()) == 1;
    };
    while (merged_from_ > 1 && merges(in) && merges(out) && merges(grad_in)) --merged_from_;
    if (merged_from_ == in.rank() && merged_from_ > 1) --merged_from_;
    tokens_ = in.shape.first(merged_from_);
    tokens_[0] = batch;
    width_ = in.shape.from(merged_from_).product();
  }

  [[nodiscard]] View rows(View view) const {
    if (!view) return view;
    view.strides = view.strides.first(merged_from_) + Shape{column_stride(view)};
    view.shape = tokens_ + Shape{width_};
    return view;
  }

  [[nodiscard]] View streams(View view, int64_t count) const {
    if (!view) return view;
    view.strides = view.strides.first(merged_from_) + Shape{view.strides[0], column_stride(view)};
    view.strides[0] *= count;
    view.shape = tokens_ + Shape{count, width_};
    return view;
  }

  [[nodiscard]] View for_every_token(View weights) const {
    for (int axis = 0; axis < merged_from_; ++axis) weights.strides = Shape{0} + weights.strides;
    weights.shape = tokens_ + weights.shape;
    return weights;
  }

 private:
  [[nodiscard]] int64_t column_stride(const View& view) const {
    return view.flat_stride(merged_from_, view.rank()).value_or(1);
  }

  int merged_from_;
  Shape tokens_;
  int64_t width_ = 0;
};

enum class Kind : uint8_t { kPre, kPost, kRes };

// What a forward call and its backward call both take.
struct Inputs {
  Inputs(Operands& operands, Kind kind, const plait_tensor* data, const plait_tensor* weights)
      : in(operands.input(kind == Kind::kPost ? "y" : "x", data)),
        h(operands.input("h", weights)),
        out_shape(in.shape) {
    require(in.rank() >= 1, in.name, " has shape ", in.shape, "; expected at least one dimension");
    require(
        h.rank() == (kind == Kind::kRes ? 2 : 1) && h.shape[0] >= 1 && h.shape[0] == h.shape[-1],
        "h has shape ", h.shape, "; expected ", kind == Kind::kRes ? "[N, N]" : "[N]",
        " for N streams, at least one");
    streams = h.shape[0];
    batch = in.shape[0];
    if (kind == Kind::kPost) {
      require(!__builtin_mul_overflow(batch, streams, &out_shape[0]), "y has shape ", in.shape,
              " and h has shape ", h.shape, ", so the result's size overflows");
      return;
    }
    require(batch % streams == 0, "x has shape ", in.shape,
            "; expected its first size to be a multiple of h's ", streams, " streams");
    batch /= streams;
    if (kind == Kind::kPre) out_shape[0] = batch;
  }

  View in, h;
  Shape out_shape;
  int64_t streams, batch;
};

void forward(Operands& operands, Kind kind, const plait_tensor* data, const plait_tensor* h,
             const plait_tensor* out) {
  const auto [in, weights, out_shape, streams, batch] = Inputs(operands, kind, data, h);
  const View result = operands.output("out", out, {out_shape, in, in.dtype}, in);
  const Layout layout(in, result, batch);
  if (kind == Kind::kPre) {
    const View x = layout.streams(in, streams);
    operands.use_tuning(tuning::Op::kStaticPre, x);
    return operands.launch(
        &Backend::mix, core::MixCall{x, layout.for_every_token(weights), layout.rows(result), {}});
  }
  core::PostCall call;
  call.out = layout.streams(result, streams);
  if (kind == Kind::kPost) {
    call.y = layout.rows(in);
    call.post = layout.for_every_token(weights);
  } else {
    call.x = layout.streams(in, streams);
    call.comb = layout.for_every_token(weights);
  }
  const tuning::Op op = kind == Kind::kPost ? tuning::Op::kStaticPost : tuning::Op::kStaticRes;
  operands.use_tuning(op, call.out);
  operands.launch(&Backend::post, call);
}

void backward(Operands& operands, Kind kind, const plait_tensor* grad_out, const plait_tensor* data,
              const plait_tensor* h, const plait_tensor* grad_data, const plait_tensor* grad_h) {
  const auto [in, weights, out_shape, streams, batch] = Inputs(operands, kind, data, h);
  const View incoming = operands.input("grad_out", grad_out, {out_shape, in, in.dtype});
  const View grad_in = operands.gradient(kind == Kind::kPost ? "grad_y" : "grad_x", grad_data, in);
  const View grad_weights = operands.gradient("grad_h", grad_h, weights);
  const Layout layout(in, incoming, batch, grad_in);
  core::BlendGradCall call;
  call.is_static = true;
  call.grad_out = layout.streams(incoming, kind == Kind::kPre ? 1 : streams);
  if (kind == Kind::kPost) {
    call.y = layout.rows(in);
    call.grad_y = layout.rows(grad_in);
    call.post = layout.for_every_token(weights);
    call.grad_post = grad_weights;
  } else {
    call.x = layout.streams(in, streams);
    call.grad_x = layout.streams(grad_in, streams);
    call.comb = layout.for_every_token(kind == Kind::kPre ? weights.with_unit_axis(1) : weights);
    call.grad_comb = grad_weights;
  }
  operands.launch(&Backend::blend_backward, call);
}

}  // namespace

plait_status plait_static_pre(const plait_tensor* x, const plait_tensor* h, const plait_tensor* out,
                              const plait_context* context) {
  return run_operator("static_pre", context, forward, Kind::kPre, x, h, out);
}

plait_status plait_static_pre_backward(const plait_tensor* grad_out, const plait_tensor* x,
                                       const plait_tensor* h, const plait_tensor* grad_x,
                                       const plait_tensor* grad_h, const plait_context* context) {
  return run_operator("static_pre_backward", context, backward, Kind::kPre, grad_out, x, h, grad_x,
                      grad_h);
}

plait_status plait_static_post(const plait_tensor* y, const plait_tensor* h,
                               const plait_tensor* out, const plait_context* context) {
  return run_operator("static_post", context, forward, Kind::kPost, y, h, out);
}

plait_status plait_static_post_backward(const plait_tensor* grad_out, const plait_tensor* y,
                                        const plait_tensor* h, const plait_tensor* grad_y,
                                        const plait_tensor* grad_h, const plait_context* context) {
  return run_operator("static_post_backward", context, backward, Kind::kPost, grad_out, y, h,
                      grad_y, grad_h);
}

plait_status plait_static_res(const plait_tensor* x, const plait_tensor* h, const plait_tensor* out,
                              const plait_context* context) {
  return run_operator("static_res", context, forward, Kind::kRes, x, h, out);
}

plait_status plait_static_res_backward(const plait_tensor* grad_out, const plait_tensor* x,
                                       const plait_tensor* h, const plait_tensor* grad_x,
                                       const plait_tensor* grad_h, const plait_context* context) {
  return run_operator("static_res_backward", context, backward, Kind::kRes, grad_out, x, h, grad_x,
                      grad_h);
}
