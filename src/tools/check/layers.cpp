// The operators inside a sublayer, which only the CPU has.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "check/report.h"
#include "check/threads.h"
#include "check/weights.h"
#include "core/dtype.h"
#include "core/range.h"

namespace plait::check {
namespace {

// The fp32 products of the halves of K, added as two ranks would add them.
Values sum_of_halves(const Array& x, const Weights& weights, int64_t rows) {
  const int64_t n = weights.codes.shape()[1];
  const int64_t k = x.shape()[2];
  const int64_t middle = core::divide_up(k, 32) / 2 * 32;
  const auto columns = [](Tensor tensor, int64_t begin, int64_t end) {
    tensor.data = static_cast<std::byte*>(tensor.data) + begin * core::size_of(tensor.dtype);
    tensor.shape[2] = end - begin;
    return tensor;
  };
  const int64_t packed = k / weights.codes.shape()[2];
  const std::vector<int32_t> experts(rows);
  const Array some = x.slice(0, rows);
  Values total(rows * n);
  for (const auto& [begin, end] : {std::pair{int64_t{0}, middle}, {middle, k}}) {
    Scales scales = {std::nullopt, weights.block.first, weights.block.second};
    if (weights.scales) {
      scales.values = columns(*weights.scales, begin / scales.block_columns,
                              core::divide_up(end, scales.block_columns));
    }
    const Array out(PLAIT_FP32, {rows, 1, n});
    grouped_linear(columns(some, begin, end), columns(weights.codes, begin / packed, end / packed),
                   Tensor(experts.data(), PLAIT_INT32, {rows, 1}), std::nullopt, out, scales, {},
                   {begin, k});
    std::ranges::transform(total, out.values(), total.begin(), [](double a, double b) {
      return static_cast<float>(a) + static_cast<float>(b);
    });
  }
  return total;
}

void check_linear(Report& report, plait_dtype format, plait_dtype dtype, int64_t n, int64_t k,
                  Random& random) {
  constexpr int64_t kRows = 41;
  report.begin(core::name_of(dtype), " by ", core::name_of(format), " N=", n, " K=", k);
  const Weights weights(format, n, k, random);
  const Array x(dtype, {kRows, 1, k}, random);
  const Array bias(PLAIT_FP32, {2, n}, random);
  std::vector<int32_t> experts(kRows);
  for (int64_t row = 0; row < kRows; ++row) experts[row] = row % 8 == 0 ? 1 : 0;
  const auto product = [&](int64_t rows, const Context& context) {
    Array out(PLAIT_FP32, {rows, 1, n});
    grouped_linear(x.slice(0, rows), weights.codes, Tensor(experts.data(), PLAIT_INT32, {rows, 1}),
                   bias, out, weights.scaling(), context);
    return out;
  };
  const Array whole = product(kRows, Threads(1));
  for (int64_t row = 0; row < kRows; ++row) {
    const Values own = x.at(row);
    Values expected = bias.at(experts[row]);
    for (int64_t j = 0; j < n; ++j) {
      expected[j] += std::inner_product(own.begin(), own.end(),
                                        weights.values.begin() + (experts[row] * n + j) * k, 0.0);
    }
    report.expect_close("linear", whole.at(row), expected, one_rounding(PLAIT_FP32, 1e-5));
  }
  for (const int64_t rows : {1, 3, 5}) {
    report.expect("linear: same bits in any batch",
                  product(rows, Threads(3)) == whole.slice(0, rows));
  }
  std::ranges::fill(experts, 0);
  const Array unbiased(PLAIT_FP32, {kRows, 1, n});
  grouped_linear(x, weights.codes, Tensor(experts.data(), PLAIT_INT32, {kRows, 1}), std::nullopt,
                 unbiased, weights.scaling());
  for (const int64_t rows : {int64_t{1}, kRows}) {
    report.expect("linear: same bits from two halves",
                  sum_of_halves(x, weights, rows) == unbiased.slice(0, rows).values());
  }
}

void check_attention(Report& report, plait_dtype dtype, Random& random) {
  constexpr int64_t kHeads = 3, kQueries = 30, kKeys = 170, kWindow = 140, kWidth = 40;
  report.begin(core::name_of(dtype));
  const Array q(dtype, {kQueries, kHeads, kWidth}, random);
  const Array k(dtype, {kKeys, kWidth}, random);
  const Array v(dtype, {kKeys, kWidth}, random);
  const Array sinks(PLAIT_FP32, {kHeads}, random);
  const auto attend = [&](int64_t queries, int64_t keys) {
    const auto by_head = [&](const Array& array, int64_t first) {
      Tensor tensor = array.view({1, kHeads, queries, kWidth}, first * kHeads * kWidth);
      tensor.strides[1] = kWidth;
      tensor.strides[2] = kHeads * kWidth;
      return tensor;
    };
    const auto last = [&](const Array& array) {
      return array.view({1, 1, keys, kWidth}, (kKeys - keys) * kWidth);
    };
    Array out(dtype, {queries, kHeads, kWidth});
    attention(by_head(q, kQueries - queries), last(k), last(v), 0.2, by_head(out, 0),
              {.sinks = sinks, .causal = true, .window = kWindow});
    return out;
  };
  const Array whole = attend(kQueries, kKeys);
  const auto [queries, keys, values] = std::tuple(q.values(), k.values(), v.values());
  Values expected(queries.size());
  for (int64_t row = 0; row < kQueries * kHeads; ++row) {
    const auto own = queries.begin() + row * kWidth;
    const int64_t end = kKeys - kQueries + row / kHeads + 1;
    double total = std::exp(sinks.values()[row % kHeads]);
    for (int64_t j = end - kWindow; j < end; ++j) {
      const double term =
          std::exp(0.2 * std::inner_product(own, own + kWidth, keys.begin() + j * kWidth, 0.0));
      total += term;
      for (int64_t d = 0; d < kWidth; ++d)
        expected[row * kWidth + d] += term * values[j * kWidth + d];
    }
    for (int64_t d = 0; d < kWidth; ++d) expected[row * kWidth + d] /= total;
  }
  report.expect_close("attention", whole.values(), expected, one_rounding(dtype, 4e-6));
  report.expect("attention: same bits in decoding",
                attend(1, kWindow) == whole.slice(kQueries - 1));
}

void check_activation(Report& report, plait_dtype dtype, Random& random) {
  report.begin(core::name_of(dtype));
  const Array x(dtype, {77}, random, 3);
  const Array out(dtype, x.shape());
  using Function = double (*)(double);
  for (const auto& [function, exact] :
       std::initializer_list<std::pair<plait_activation_function, Function>>{
           {PLAIT_SIGMOID, [](double z) { return 1 / (1 + std::exp(-z)); }},
           {PLAIT_SILU, [](double z) { return z / (1 + std::exp(-z)); }},
           {PLAIT_GELU_TANH,
            [](double z) {
              return z / 2 * (1 + std::tanh(0.7978845608028654 * (z + 0.044715 * z * z * z)));
            }},
           {PLAIT_SOFTPLUS, [](double z) { return std::log1p(std::exp(z)); }},
           {PLAIT_EXP, [](double z) { return std::exp(z); }}}) {
    activation(x, function, out);
    Values expected = x.values();
    std::ranges::transform(expected, expected.begin(), exact);
    const Tolerance rounding = one_rounding(dtype, 1e-7);
    report.expect_close("activation", out.values(), expected,
                        {rounding.relative + 1e-6, rounding.absolute});
  }
}

}  // namespace

void check_layers(Report& report) {
  if (device_in_use->kind() != PLAIT_CPU) return;
  Random random(7);
  for (const plait_dtype dtype : kDtypes) {
    for (const plait_dtype format : {dtype, PLAIT_FP8_E4M3, PLAIT_UINT8}) {
      check_linear(report, format, dtype, 37, 70, random);
      check_linear(report, format, dtype, 19, 1090, random);
    }
    check_attention(report, dtype, random);
    check_activation(report, dtype, random);
  }
}

}  // namespace plait::check
