// The static operators are the dynamic ones' mixing, with one set of weights for every token.
#include <algorithm>

#include "cpu/backend.h"
#include "ops/arguments.h"
#include "ops/guard.h"

using namespace plait;
using namespace plait::ops;
using core::require;
using core::Shape;
using core::View;

namespace {

// Reads [B*N, ...] or [B, ...] arrays as tokens of [N, width] or [width]. The trailing axes that
// are contiguous in both the input and the output merge into one long row.
class Layout {
 public:
  Layout(const View& in, const View& out, int64_t batch) : merged_from_(in.rank()) {
    const auto merges = [&](const View& view) {
      return view.flat_stride(merged_from_ - 1, view.rank()) == 1;
    };
    while (merged_from_ > 1 && merges(in) && merges(out)) --merged_from_;
    if (merged_from_ == in.rank() && merged_from_ > 1) --merged_from_;
    tokens_ = in.shape.first(merged_from_);
    tokens_[0] = batch;
    width_ = in.shape.from(merged_from_).product();
  }

  [[nodiscard]] View rows(View view) const {
    view.strides = view.strides.first(merged_from_) + Shape{column_stride(view)};
    view.shape = tokens_ + Shape{width_};
    return view;
  }

  [[nodiscard]] View streams(View view, int64_t count) const {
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

View data_of(const char* name, const plait_tensor* tensor) {
  View view = view_of(name, tensor);
  require(view.rank() >= 1, name, " has shape ", view.shape, "; expected at least one dimension");
  return view;
}

View weights_of(const plait_tensor* tensor, int rank) {
  View h = view_of("h", tensor);
  require(h.rank() == rank && h.shape[0] >= 1 && h.shape[0] == h.shape[-1], "h has shape ", h.shape,
          "; expected ", rank == 1 ? "[N]" : "[N, N]", " for N streams, at least one");
  return h;
}

int64_t batch_of(const View& x, const View& h) {
  require(x.shape[0] % h.shape[0] == 0, "x has shape ", x.shape,
          "; expected its first size to be a multiple of h's ", h.shape[0], " streams");
  return x.shape[0] / h.shape[0];
}

Shape with_rows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

}  // namespace

plait_status plait_static_pre(const plait_tensor* x, const plait_tensor* h, const plait_tensor* out,
                              const plait_context* context) {
  return guard("static_pre", [&] {
    const View in = data_of("x", x);
    const View weights = weights_of(h, 1);
    const int64_t batch = batch_of(in, weights);
    const View result = output_of("out", out, with_rows(in.shape, batch), in.dtype, in);
    require_disjoint({&result}, {&in, &weights}, &in);
    const Layout layout(in, result, batch);
    core::MixCall call;
    call.x = layout.streams(in, weights.shape[0]);
    call.pre = layout.for_every_token(weights);
    call.u = layout.rows(result);
    cpu::mix(call, context_of(context));
  });
}

plait_status plait_static_post(const plait_tensor* y, const plait_tensor* h,
                               const plait_tensor* out, const plait_context* context) {
  return guard("static_post", [&] {
    const View in = data_of("y", y);
    const View weights = weights_of(h, 1);
    int64_t rows = 0;
    require(!__builtin_mul_overflow(in.shape[0], weights.shape[0], &rows), "y has shape ", in.shape,
            " and h has shape ", weights.shape, ", so the result's size overflows");
    const View result = output_of("out", out, with_rows(in.shape, rows), in.dtype, in);
    require_disjoint({&result}, {&in, &weights}, &in);
    const Layout layout(in, result, in.shape[0]);
    core::PostCall call;
    call.y = layout.rows(in);
    call.post = layout.for_every_token(weights);
    call.out = layout.streams(result, weights.shape[0]);
    cpu::post(call, context_of(context));
  });
}

plait_status plait_static_res(const plait_tensor* x, const plait_tensor* h, const plait_tensor* out,
                              const plait_context* context) {
  return guard("static_res", [&] {
    const View in = data_of("x", x);
    const View weights = weights_of(h, 2);
    const int64_t batch = batch_of(in, weights);
    const View result = output_of("out", out, in.shape, in.dtype, in);
    require_disjoint({&result}, {&in, &weights}, &in);
    const Layout layout(in, result, batch);
    core::PostCall call;
    call.x = layout.streams(in, weights.shape[0]);
    call.comb = layout.for_every_token(weights);
    call.out = layout.streams(result, weights.shape[0]);
    cpu::post(call, context_of(context));
  });
}
