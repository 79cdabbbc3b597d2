#include <cmath>

#include "check/layer.h"
#include "check/report.h"
#include "core/dtype.h"

namespace plait::check {
namespace {

constexpr Tolerance kOfWeights = {0, 5e-5};

// One rounding, plus the weights' error carried through.
Tolerance of_mix(const Setup& setup, const Values& x) {
  return one_rounding(setup.dtype, kOfWeights.absolute * largest_magnitude(x));
}

void check_post(Report& report, const Setup& setup, const State& in) {
  const Array out(setup.dtype, in.x.shape());
  mhc_post(in.row, in.x, in.post, in.comb, out);
  for (int64_t t = 0; t < setup.tokens; ++t) {
    report.expect_close(
        "mhc_post", out.at(t),
        reference::post(in.row.at(t), in.x.at(t), in.post.at(t), values_at(in.comb, t)),
        one_rounding(setup.dtype, 2e-6));
  }
}

void check_pre(Report& report, const Setup& setup, const Array& x, const Parameters& parameters) {
  const State plain(setup);
  const State normed(setup);
  const State parts(setup);
  const Array pre(PLAIT_FP32, plain.post.shape());
  mhc_pre(x, parameters.params(), plain.row, plain.post, plain.comb);
  mhc_pre(x, parameters.params(true), normed.row, normed.post, normed.comb);
  mhc_weights(x, parameters.params(), pre, parts.post, parts.comb);
  mhc_mix(x, pre, parts.row);
  report.expect("mhc_mix", parts == plain);
  for (int64_t t = 0; t < setup.tokens; ++t) {
    const reference::Weights expected = parameters.weights(x.at(t), setup.streams);
    report.expect_close("mhc_weights", pre.at(t), expected.pre, kOfWeights);
    report.expect_close("mhc_weights", parts.post.at(t), expected.post, kOfWeights);
    report.expect_close("mhc_weights", values_at(parts.comb, t), expected.comb, kOfWeights);
    report.expect_close("mhc_pre", plain.row.at(t), reference::mix(x.at(t), expected.pre),
                        of_mix(setup, x.at(t)));
    report.expect_close("mhc_pre", normed.row.at(t),
                        reference::normalise(plain.row.at(t), parameters.norm_weight.values(),
                                             parameters.variant.rms_eps),
                        one_rounding(setup.dtype, 4e-6));
  }
}

void check_head(Report& report, const Setup& setup, const Array& x, Random& random) {
  const Parameters parameters(setup, 1, random);
  const bool is_mean = parameters.variant.head == PLAIT_HEAD_MEAN;
  MhcParams params = is_mean ? MhcParams{.variant = parameters.variant} : parameters.params();
  const Array u(setup.dtype, {setup.tokens, setup.width});
  const Array normed(setup.dtype, u.shape());
  mhc_head(x, params, u);
  params.norm_weight = parameters.norm_weight;
  params.norm_eps = 0.25;
  mhc_head(x, params, normed);
  for (int64_t t = 0; t < setup.tokens; ++t) {
    const Values pre = is_mean ? Values(setup.streams, 1.0 / static_cast<double>(setup.streams))
                               : parameters.weights(x.at(t), setup.streams).pre;
    report.expect_close("mhc_head", u.at(t), reference::mix(x.at(t), pre), of_mix(setup, x.at(t)));
    report.expect_close("mhc_head", normed.at(t),
                        reference::normalise(u.at(t), parameters.norm_weight.values(), 0.25),
                        one_rounding(setup.dtype, 4e-6));
  }
}

void check_fused(Report& report, const Setup& setup, const State& in, const MhcParams& params) {
  const State apart(setup);
  mhc_post(in.row, in.x, in.post, in.comb, apart.x);
  mhc_pre(apart.x, params, apart.row, apart.post, apart.comb);
  report.expect("mhc_post_pre", post_pre(setup, in, params) == apart);
  State in_place(setup);
  in_place.x = in.x;
  mhc_post_pre(in.row, in_place.x, in.post, in.comb, params, in_place.x, in_place.row,
               in_place.post, in_place.comb);
  report.expect("mhc_post_pre", in_place == apart);
}

void check_setup(Report& report, const Setup& setup, Random& random) {
  report.begin(setup.variant, " ", core::name_of(setup.dtype), " tokens=", setup.tokens,
               " n=", setup.streams, " D=", setup.width, " y=", core::name_of(setup.y_dtype),
               " fn=", core::name_of(setup.parameter_dtype));
  State in(setup, random);
  const int64_t per_token = setup.streams * setup.width;
  for (int64_t k = 0; k < per_token && setup.tokens > 2; ++k) {
    in.x.set(per_token + k, 0);  // padding
    // Quiet enough for rms_eps to matter, with one stream far louder than the others.
    in.x.set(2 * per_token + k, (k < setup.width ? 4e-3 : 2e-4) * std::sin(static_cast<double>(k)));
  }
  const Parameters parameters(setup, setup.has_comb() ? 3 : 2, random);
  check_post(report, setup, in);
  check_pre(report, setup, in.x, parameters);
  check_head(report, setup, in.x, random);
  check_fused(report, setup, in, parameters.params(true));
}

void check_sinkhorn(Report& report, Random& random) {
  for (const char* name : {"deepseek_v4", "paper"}) {
    for (const int64_t n : {1, 2, 4, 7, 16}) {
      for (const int spread : {1, 100}) {
        report.begin(name, " n=", n, " logits of order ", spread);
        Variant variant(name);
        variant.iterations = n == 7 ? 3 : 20;
        Array logits(n == 2 ? PLAIT_BF16 : PLAIT_FP32, {19, n, n}, random, spread);
        // In the first matrix a row and a column vanish under a plain exp.
        for (int64_t k = 0; k < n * n; ++k) logits.set(k, k < n || k % n == 0 ? -spread : spread);
        const Array comb(PLAIT_FP32, logits.shape());
        sinkhorn(logits, variant, comb);
        for (int64_t t = 0; t < logits.shape()[0]; ++t) {
          report.expect_close("sinkhorn", comb.at(t), reference::sinkhorn(logits.at(t), n, variant),
                              kOfWeights);
        }
      }
    }
  }
}

}  // namespace

void check_dynamic(Report& report) {
  Random random(2);
  for (const char* variant : {"deepseek_v4", "glm5", "hy4", "paper"}) {
    for (const plait_dtype dtype : kDtypes)
      check_setup(report, {7, 4, 565, dtype, variant}, random);
    check_setup(report, {0, 4, 64, PLAIT_BF16, variant}, random);
    check_setup(report, {3, 3, 1, PLAIT_FP32, variant}, random);
  }
  for (int64_t n = 1; n <= PLAIT_MAX_STREAMS; ++n) {
    check_setup(report, {n % 6 + 1, n, 3 + 5 * n, kDtypes[n % 3]}, random);
  }
  for (size_t i = 0; i < 9; ++i) {
    check_setup(report,
                {5, i % 2 == 0 ? 4 : 2, 97, kDtypes[i / 3], i % 4 == 3 ? "hy4" : "deepseek_v4",
                 kDtypes[i % 3], kDtypes[(i + i / 3) % 3]},
                random);
  }
  check_setup(report, {3, 4, 7168}, random);
  check_sinkhorn(report, random);
}

}  // namespace plait::check
