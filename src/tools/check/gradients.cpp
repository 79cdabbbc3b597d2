// The backward kernels, against central differences of the float64 reference.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "check/layer.h"
#include "check/report.h"
#include "core/dtype.h"

namespace plait::check {
namespace {

using Inputs = std::vector<Values>;
using Loss = std::function<double(const Inputs&)>;

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Item `index` of `count` equal parts.
Values item(const Values& all, int64_t index, int64_t count) {
  const int64_t size = std::ssize(all) / count;
  return {all.begin() + index * size, all.begin() + (index + 1) * size};
}

// Along a random direction, an error of relative size e moves the slope by about e times the
// gradient's norm. Rounding u and the gradients is part of e.
void expect_gradients(Report& report, const char* subject, const Loss& loss,
                      const std::vector<Array>& inputs, const std::vector<Array>& gradients,
                      plait_dtype dtype, Random& random) {
  constexpr double kStep = 1e-6;
  Inputs point;
  for (const Array& input : inputs) point.push_back(input.values());
  for (size_t k = 0; k < gradients.size(); ++k) {
    const Values direction = Array(PLAIT_FP32, inputs[k].shape(), random).values();
    const auto loss_at = [&](double step) {
      Inputs moved = point;
      for (size_t i = 0; i < direction.size(); ++i) moved[k][i] += step * direction[i];
      return loss(moved);
    };
    const Values gradient = gradients[k].values();
    const double allowed = (dtype == PLAIT_FP32 ? 1e-4 : 3e-2) * std::sqrt(dot(gradient, gradient));
    report.expect_close(subject, {dot(gradient, direction)},
                        {(loss_at(kStep) - loss_at(-kStep)) / (2 * kStep)}, {0, allowed});
  }
}

void check_fused(Report& report, const Setup& setup, Random& random) {
  report.begin(setup.variant, " ", core::name_of(setup.dtype), " tokens=", setup.tokens,
               " n=", setup.streams, " D=", setup.width);
  const State in(setup, random);
  const State incoming(setup, random);
  const Parameters parameters(setup, setup.has_comb() ? 3 : 2, random);
  MhcParams params = parameters.params(true);
  const Array saved(PLAIT_FP32, {setup.tokens, parameters.rows + 1});
  params.saved = saved;
  const State out = post_pre(setup, in, params);

  std::vector<Array> inputs = {in.row,
                               in.x,
                               in.post,
                               parameters.fn,
                               parameters.scale,
                               parameters.base,
                               parameters.norm_weight};
  if (in.comb) inputs.push_back(*in.comb);
  std::vector<Array> grads;
  std::ranges::transform(inputs, std::back_inserter(grads), like);
  mhc_post_pre_backward(incoming.x, incoming.row, incoming.post, incoming.comb, in.row, in.x,
                        in.post, in.comb, params, out.x, grads[0], grads[1], grads[2],
                        in.comb ? OptionalTensor(grads[7]) : std::nullopt,
                        {grads[3], grads[4], grads[5], grads[6]});

  // The pre read the streams as rounded, and the gradient treats that rounding as a constant.
  std::vector<Values> roundings;
  for (int64_t t = 0; t < setup.tokens; ++t) {
    Values& rounding = roundings.emplace_back(out.x.at(t));
    const Values exact =
        reference::post(in.row.at(t), in.x.at(t), in.post.at(t), values_at(in.comb, t));
    std::ranges::transform(rounding, exact, rounding.begin(), std::minus{});
  }
  const Loss loss = [&](const Inputs& at) {
    double total = 0;
    for (int64_t t = 0; t < setup.tokens; ++t) {
      const auto own = [&](size_t k) {
        return k < at.size() ? item(at[k], t, setup.tokens) : Values{};
      };
      Values x = reference::post(own(0), own(1), own(2), own(7));
      std::ranges::transform(x, roundings[t], x.begin(), std::plus{});
      const auto weights =
          reference::weights(x, setup.streams, at[3], at[4], at[5], params.variant);
      const Values u =
          reference::normalise(reference::mix(x, weights.pre), at[6], params.variant.rms_eps);
      total += dot(x, incoming.x.at(t)) + dot(u, incoming.row.at(t)) +
               dot(weights.post, incoming.post.at(t)) +
               dot(weights.comb, values_at(incoming.comb, t));
    }
    return total;
  };
  expect_gradients(report, "mhc_post_pre_backward", loss, inputs, grads, setup.dtype, random);
}

void check_head(Report& report, const Setup& setup, Random& random) {
  const State in(setup, random);
  const Parameters parameters(setup, 1, random);
  MhcParams params = parameters.params();
  const Array saved(PLAIT_FP32, {setup.tokens, parameters.rows + 1});
  params.saved = saved;
  mhc_head(in.x, params, like(in.row));
  const std::vector<Array> grads = {like(in.x), like(parameters.fn)};
  mhc_head_backward(in.row, in.x, params, grads[0], {.fn = grads[1]});
  const Loss loss = [&](const Inputs& at) {
    double total = 0;
    for (int64_t t = 0; t < setup.tokens; ++t) {
      const Values x = item(at[0], t, setup.tokens);
      const auto weights = reference::weights(x, setup.streams, at[1], parameters.scale.values(),
                                              parameters.base.values(), params.variant);
      total += dot(reference::mix(x, weights.pre), in.row.at(t));
    }
    return total;
  };
  expect_gradients(report, "mhc_head_backward", loss, {in.x, parameters.fn}, grads, setup.dtype,
                   random);
}

void check_post_and_mix(Report& report, const Setup& setup, Random& random) {
  const State in(setup, random);
  const State incoming(setup, random);
  std::vector<Array> inputs = {in.x, in.post, in.row};
  if (in.comb) inputs.push_back(*in.comb);
  std::vector<Array> grads;
  std::ranges::transform(inputs, std::back_inserter(grads), like);
  const auto loss_of = [&](bool is_mix) {
    return [&, is_mix](const Inputs& at) {
      double total = 0;
      for (int64_t t = 0; t < setup.tokens; ++t) {
        const auto own = [&](size_t k) {
          return k < at.size() ? item(at[k], t, setup.tokens) : Values{};
        };
        total += is_mix ? dot(reference::mix(own(0), own(1)), incoming.row.at(t))
                        : dot(reference::post(own(2), own(0), own(1), own(3)), incoming.x.at(t));
      }
      return total;
    };
  };
  mhc_post_backward(incoming.x, in.row, in.x, in.post, in.comb, grads[2], grads[0], grads[1],
                    in.comb ? OptionalTensor(grads[3]) : std::nullopt);
  expect_gradients(report, "mhc_post_backward", loss_of(false), inputs, grads, setup.dtype, random);
  grads = {like(in.x), like(in.post)};
  mhc_mix_backward(incoming.row, in.x, in.post, grads[0], grads[1]);
  expect_gradients(report, "mhc_mix_backward", loss_of(true), inputs, grads, setup.dtype, random);
}

void check_static(Report& report, const Setup& setup, Random& random) {
  const int64_t n = setup.streams;
  const Array x(setup.dtype, {n, setup.tokens, setup.width}, random);
  const Array incoming(setup.dtype, x.shape(), random);
  const Array h(PLAIT_FP32, {n, n}, random);
  const std::vector<Array> grads = {like(x), like(h)};
  static_res_backward(incoming, x, h, grads[0], grads[1]);
  const Loss loss = [&](const Inputs& at) {
    return dot(reference::post(Values(at[0].size() / n), at[0], Values(n), at[1]),
               incoming.values());
  };
  expect_gradients(report, "static_res_backward", loss, {x, h}, grads, setup.dtype, random);
}

void check_sinkhorn(Report& report, const Setup& setup, Random& random) {
  const int64_t n = setup.streams;
  const Variant variant(setup.variant);
  const Array logits(PLAIT_FP32, {n, n}, random, 2);
  const Array incoming(PLAIT_FP32, {n, n}, random);
  const std::vector<Array> grads = {like(logits)};
  sinkhorn_backward(incoming, logits, variant, grads[0]);
  const Loss loss = [&](const Inputs& at) {
    return dot(reference::sinkhorn(at[0], n, variant), incoming.values());
  };
  expect_gradients(report, "sinkhorn_backward", loss, {logits}, grads, PLAIT_FP32, random);
}

}  // namespace

void check_gradients(Report& report) {
  Random random(4);
  const int64_t many = std::max<int64_t>(201, 14 * multiprocessors() + 5);
  for (const Setup& setup : {Setup{13, 4, 549, PLAIT_FP32}, Setup{many, 4, 19, PLAIT_FP32, "paper"},
                             Setup{27, 3, 70, PLAIT_FP32, "hy4"}, Setup{2, 9, 33, PLAIT_FP32},
                             Setup{26, 4, 100, PLAIT_BF16}, Setup{5, 2, 65, PLAIT_FP16}}) {
    check_fused(report, setup, random);
    check_head(report, setup, random);
    check_post_and_mix(report, setup, random);
    check_static(report, setup, random);
    if (setup.has_comb()) check_sinkhorn(report, setup, random);
  }
}

}  // namespace plait::check
