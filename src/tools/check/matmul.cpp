#include <algorithm>
#include <cmath>

#include "check/report.h"
#include "check/threads.h"
#include "core/dtype.h"
#include "core/range.h"

namespace plait::check {
namespace {

struct Sizes {
  int64_t m, n, k;
};

// A matrix's values again, in memory that is transposed or not, with NaN between its rows.
class Stored {
 public:
  Stored(const Array& matrix, bool is_transposed, int64_t row_multiple)
      : rows_(matrix.shape()[0]),
        columns_(matrix.shape()[1]),
        is_transposed_(is_transposed),
        pitch_(core::round_up((is_transposed ? rows_ : columns_) + 1, row_multiple)),
        memory_(matrix.dtype(), {is_transposed ? columns_ : rows_, pitch_}) {
    const Values values = matrix.values();
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      const int64_t i = index / columns_;
      const int64_t j = index % columns_;
      memory_.set(is_transposed ? j * pitch_ + i : i * pitch_ + j,
                  static_cast<float>(values[index]));
    }
  }

  operator Tensor() const {
    Tensor tensor = memory_.view({rows_, columns_});
    tensor.strides[0] = is_transposed_ ? 1 : pitch_;
    tensor.strides[1] = is_transposed_ ? pitch_ : 1;
    return tensor;
  }

 private:
  int64_t rows_, columns_;
  bool is_transposed_;
  int64_t pitch_;
  Array memory_;
};

struct Problem {
  Problem(Report& report, const Sizes& given, plait_dtype dtype, Random& random)
      : sizes(given),
        a(dtype, {sizes.m, sizes.k}, random),
        b(dtype, {sizes.k, sizes.n}, random, 1 / std::sqrt(static_cast<double>(sizes.k + 1))),
        bias(sizes.n % 2 == 0 ? PLAIT_FP32 : dtype, {sizes.n}, random) {
    report.begin(core::name_of(dtype), " M=", sizes.m, " N=", sizes.n, " K=", sizes.k);
  }

  [[nodiscard]] Array product(const Tensor& left, const Tensor& right, int64_t split_k = 0,
                              const Context& context = {}) const {
    Array out(PLAIT_FP32, {left.shape[0], sizes.n});
    matmul(left, right, bias, out, split_k, context);
    return out;
  }

  [[nodiscard]] Values expected() const {
    const auto [m, n, k] = sizes;
    const auto [left, right, added] = std::tuple(a.values(), b.values(), bias.values());
    Values expected(m * n);
    for (int64_t i = 0; i < m; ++i) {
      std::ranges::copy(added, expected.begin() + i * n);
      for (int64_t at = 0; at < k; ++at) {
        for (int64_t j = 0; j < n; ++j) expected[i * n + j] += left[i * k + at] * right[at * n + j];
      }
    }
    return expected;
  }

  // The results are of order one.
  void expect_right(Report& report, const Array& out) const {
    report.expect_close("matmul", out.values(), expected(), one_rounding(out.dtype(), 2e-5));
  }

  Sizes sizes;
  Array a, b, bias;
};

void check_layouts(Report& report, const Problem& problem) {
  const auto& [sizes, a, b, bias] = problem;
  const Array plain = problem.product(a, b);
  problem.expect_right(report, plain);
  const Array rounded(a.dtype(), plain.shape());
  matmul(a, b, bias, rounded);
  problem.expect_right(report, rounded);
  for (int form = 0; form < 5; ++form) {
    const int64_t multiple = form < 4 ? 8 : 1;
    report.expect("matmul: same bits in any layout",
                  problem.product(Stored(a, form % 2 == 1, multiple),
                                  Stored(b, form >= 2, multiple)) == plain);
  }
}

void check_same_bits(Report& report, const Problem& problem) {
  const auto& [sizes, a, b, bias] = problem;
  const Array whole = problem.product(a, b, 1, Threads(1));
  problem.expect_right(report, whole);
  for (const auto& [split_k, threads] : {std::pair{0, 3}, {2, 1}, {1000, 64}}) {
    report.expect("matmul: same bits in any split",
                  problem.product(a, b, split_k, Threads(threads)) == whole);
  }
  const Stored transposed(b, true, 8);
  const Prepared prepared(transposed);
  for (const auto& [rows, weights] : {std::pair<int64_t, Tensor>{1, b},
                                      {1, transposed},
                                      {2, transposed},
                                      {3, b},
                                      {1, prepared.tensor()},
                                      {7, prepared.tensor()},
                                      {sizes.m, prepared.tensor()}}) {
    report.expect("matmul: same bits in any batch",
                  problem.product(a.slice(sizes.m - rows, rows), weights) ==
                      whole.slice(sizes.m - rows, rows));
  }
}

// Terms of one sign, whose roundings all err the same way. The bounds are those of the manual.
void check_long_sum(Report& report, Problem problem) {
  const auto [m, n, k] = problem.sizes;
  for (Array* const operand : {&problem.a, &problem.b, &problem.bias}) {
    const Values values = operand->values();
    for (int64_t i = 0; i < std::ssize(values); ++i)
      operand->set(i, static_cast<float>(std::abs(values[i])));
  }
  const auto depth = static_cast<double>(k);
  const double roundings = multiprocessors() > 0 ? 640 + depth / 512 : 512 + depth / 256;
  report.expect_close("matmul", problem.product(problem.a, problem.b).values(), problem.expected(),
                      {roundings * 0x1p-24, 0});
}

// Each touches its own row or column, and not the padding of a last tile.
void check_non_finite(Report& report, Problem problem) {
  const auto [m, n, k] = problem.sizes;
  problem.a.set(k - 1, INFINITY);
  problem.a.set(m * k - 1, NAN);
  problem.b.set((k - 1) * n + 1, 0);
  problem.b.set(n - 1, -INFINITY);
  problem.expect_right(report, problem.product(problem.a, problem.b));
  problem.expect_right(report, problem.product(problem.a, Stored(problem.b, true, 8), 2));
}

}  // namespace

void check_matmul(Report& report) {
  Random random(5);
  for (const plait_dtype dtype : kDtypes) {
    for (const Sizes& sizes : {Sizes{1, 1, 1},
                               {0, 5, 8},
                               {5, 0, 8},
                               {3, 9, 0},
                               {1, 37, 300},
                               {4, 24, 77},
                               {17, 3, 529},
                               {70, 131, 45}}) {
      check_layouts(report, Problem(report, sizes, dtype, random));
    }
    check_same_bits(report,
                    Problem(report, {20, dtype == PLAIT_FP16 ? 40 : 64, 2100}, dtype, random));
    check_long_sum(report, Problem(report, {1, 2, 1 << 15}, dtype, random));
    check_non_finite(report, Problem(report, {3, 19, 1027}, dtype, random));
    check_non_finite(report, Problem(report, {35, 21, 33}, dtype, random));
  }
  // Wide and tall enough for the largest tiles and for several blocks, with one chunk or more.
  const int64_t units = multiprocessors();
  const Sizes wide =
      units > 0 ? Sizes{std::max<int64_t>(units / 5, 1) * 128 - 60, 1030, 70} : Sizes{100, 270, 70};
  const Sizes deep = units > 0 ? Sizes{32 * units + 2, 250, 1030} : Sizes{110, 64, 1300};
  check_layouts(report, Problem(report, wide, PLAIT_BF16, random));
  check_same_bits(report, Problem(report, deep, PLAIT_FP16, random));
}

}  // namespace plait::check
