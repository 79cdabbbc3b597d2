// Random inputs for the dynamic operators, and arrays for their results.
#pragma once

#include <cmath>
#include <string_view>

#include "check/array.h"

namespace plait::check {

struct Setup {
  int64_t tokens, streams, width;
  plait_dtype dtype = PLAIT_BF16;
  const char* variant = "deepseek_v4";
  plait_dtype y_dtype = dtype;
  plait_dtype parameter_dtype = PLAIT_FP32;

  [[nodiscard]] bool has_comb() const { return std::string_view(variant) != "hy4"; }
};

// Logits come out of order one.
struct Parameters {
  Parameters(const Setup& setup, int64_t parts, Random& random)
      : rows(setup.streams * (parts == 3 ? setup.streams + 2 : parts)),
        fn(setup.parameter_dtype, {rows, setup.streams * setup.width}, random,
           1 / std::sqrt(static_cast<double>(setup.streams * setup.width))),
        scale(setup.parameter_dtype, {parts}, random),
        base(setup.parameter_dtype, {rows}, random),
        norm_weight(setup.parameter_dtype, {setup.width}, random),
        variant(setup.variant) {}

  [[nodiscard]] MhcParams params(bool with_norm = false) const {
    return {fn, scale, base, variant, with_norm ? OptionalTensor(norm_weight) : std::nullopt};
  }

  [[nodiscard]] reference::Weights weights(const Values& x, int64_t streams) const {
    return reference::weights(x, streams, fn.values(), scale.values(), base.values(), variant);
  }

  int64_t rows;
  Array fn, scale, base, norm_weight;
  Variant variant;
};

// What passes from one sublayer to the next: the streams, a row, and the weights of a post.
struct State {
  // To be written.
  explicit State(const Setup& setup)
      : x(setup.dtype, {setup.tokens, setup.streams, setup.width}),
        row(setup.dtype, {setup.tokens, setup.width}),
        post(PLAIT_FP32, {setup.tokens, setup.streams}) {
    if (setup.has_comb()) comb = Array(PLAIT_FP32, {setup.tokens, setup.streams, setup.streams});
  }

  // To be read. A random comb is not symmetric, so it shows a missing transpose.
  State(const Setup& setup, Random& random) : State(setup) {
    x = Array(setup.dtype, x.shape(), random);
    row = Array(setup.y_dtype, row.shape(), random);
    post = Array(PLAIT_FP32, post.shape(), random);
    if (comb)
      comb = Array(PLAIT_FP32, comb->shape(), random, 1.0 / static_cast<double>(setup.streams));
  }

  [[nodiscard]] State slice(int64_t first, int64_t count) const {
    return {x.slice(first, count), row.slice(first, count), post.slice(first, count),
            comb ? OptionalArray(comb->slice(first, count)) : std::nullopt};
  }

  bool operator==(const State&) const = default;

  Array x, row, post;
  OptionalArray comb;

 private:
  State(Array streams, Array one_row, Array gates, OptionalArray matrix)
      : x(std::move(streams)),
        row(std::move(one_row)),
        post(std::move(gates)),
        comb(std::move(matrix)) {}
};

inline State post_pre(Setup setup, const State& in, const MhcParams& params,
                      const Context& context = {}) {
  setup.tokens = in.x.shape()[0];
  State out(setup);
  mhc_post_pre(in.row, in.x, in.post, in.comb, params, out.x, out.row, out.post, out.comb, context);
  return out;
}

}  // namespace plait::check
