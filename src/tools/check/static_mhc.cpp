#include "check/report.h"
#include "core/dtype.h"

namespace plait::check {
namespace {

struct Case {
  int64_t batch, length, width, streams;
};

void check_case(Report& report, const Case& sizes, plait_dtype dtype, Random& random) {
  const auto [batch, length, width, n] = sizes;
  report.begin(core::name_of(dtype), " B=", batch, " S=", length, " D=", width, " N=", n);
  const Array x(dtype, {batch * n, length, width}, random);
  const Array y(dtype, {batch, length, width}, random);
  const plait_dtype weights_dtype = n % 2 == 0 ? PLAIT_FP32 : dtype;
  const Array gates(weights_dtype, {n}, random, 1.0 / static_cast<double>(n));
  const Array matrix(weights_dtype, {n, n}, random, 1.0 / static_cast<double>(n));

  const Array pre(dtype, y.shape());
  const Array post(dtype, x.shape());
  const Array res(dtype, x.shape());
  const Array in_place = x;  // NOLINT(performance-unnecessary-copy-initialization): written below
  static_pre(x, gates, pre);
  static_post(y, gates, post);
  static_res(x, matrix, res);
  static_res(in_place, matrix, in_place);
  report.expect("static_res", in_place == res);

  const Tolerance of_sum = one_rounding(dtype, 1e-6);
  const Tolerance of_product = one_rounding(dtype, dtype == PLAIT_FP32 ? 0 : 1e-6);
  for (int64_t b = 0; b < batch; ++b) {
    const Values streams = x.slice(b * n, n).values();
    report.expect_close("static_pre", pre.at(b), reference::mix(streams, gates.values()), of_sum);
    report.expect_close("static_post", post.slice(b * n, n).values(),
                        reference::post(y.at(b), Values(streams.size()), gates.values(), {}),
                        of_product);
    report.expect_close(
        "static_res", res.slice(b * n, n).values(),
        reference::post(Values(length * width), streams, Values(n), matrix.values()), of_sum);
  }
}

// Large enough that the kernels write past the caches, with rows that start anywhere in a line.
void check_large(Report& report, plait_dtype dtype, int64_t n, int64_t width, Random& random) {
  report.begin(core::name_of(dtype), " beyond the caches, D=", width, " N=", n);
  const int64_t batch = (int64_t{26} << 20) / (n * width * core::size_of(dtype));
  const Array item(dtype, {n, width}, random);
  const Array gates(PLAIT_FP32, {n}, random);
  const Array matrix(PLAIT_FP32, {n, n}, random);
  // One item, repeated by a zero stride, must give its own small result over and over.
  const auto compare = [&](const char* subject, auto run, const Array& in, const Array& h,
                           int64_t rows) {
    const Array small(dtype, {rows, width});
    run(in, h, small, Context{});
    Tensor repeated = in.view({in.shape()[0], batch, width});
    repeated.strides[0] = width;
    repeated.strides[1] = 0;
    const Array large(dtype, {batch, rows, width});
    Tensor by_stream = large.view({rows, batch, width});
    by_stream.strides[0] = width;
    by_stream.strides[1] = rows * width;
    run(repeated, h, by_stream, Context{});
    for (int64_t b = 0; b < batch; b += 7) report.expect(subject, large.at(b) == small.values());
  };
  compare("static_pre", static_pre, item, gates, 1);
  compare("static_post", static_post, item.slice(0), gates, n);
  compare("static_res", static_res, item, matrix, n);
}

}  // namespace

void check_static(Report& report) {
  Random random(1);
  for (const plait_dtype dtype : kDtypes) {
    for (const Case& sizes : {Case{2, 8, 1, 4}, Case{1, 1, 7, 1}, Case{3, 5, 15, 2},
                              Case{2, 3, 33, 3}, Case{1, 9, 1031, 4}, Case{5, 1, 640, 8},
                              Case{1, 2, 300, 37}, Case{0, 4, 8, 4}, Case{2, 0, 8, 4}}) {
      check_case(report, sizes, dtype, random);
    }
  }
  check_large(report, PLAIT_BF16, 4, 4096 + 32, random);
  check_large(report, PLAIT_FP32, 3, 4099, random);
}

}  // namespace plait::check
