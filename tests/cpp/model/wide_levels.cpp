// Runs the products of one wide level on the model of its instructions: "avx512", "dot" or "amx".
// "subnormal" runs that unit of AVX2 as it is, also on a CPU that would not choose it.
// They must have the bits of this CPU's own kernels, and the recorded hashes.
#include <atomic>
#include <cstring>
#include <string_view>

#include "../expect.h"
#include "../level.h"
#include "check/check.h"
#include "check/weights.h"
#include "cpu/dispatch.h"
#include "cpu/trial_product.h"

namespace plait::cpu {
namespace model_avx512 {
void install(Kernels& kernels, ProductKernels& products);
}
namespace model_dot {
BFloat16Product unit();
}
namespace model_amx {
BFloat16Product unit();
}
}  // namespace plait::cpu

namespace {

using namespace plait;
using check::Array;

cpu::Level own_level;
cpu::Level modelled_level;
cpu::BFloat16Product unit;
std::atomic<int> taken = 0, declined = 0;

cpu::BFloat16Product unit_named(std::string_view name) {
  if (name == "dot") return cpu::model_dot::unit();
  if (name == "amx") return cpu::model_amx::unit();
#ifdef __x86_64__
  return cpu::avx2::kBFloat16Product;
#else
  return {};
#endif
}

void use(const cpu::Level& level) {
  const_cast<cpu::Level&>(cpu::machine().choice.permitted()) = level;
}

// `run` writes its argument.
bool has_own_bits(const std::vector<int64_t>& shape, const auto& run) {
  const Array expected(PLAIT_FP32, shape), got(PLAIT_FP32, shape);
  use(own_level);
  run(expected);
  use(modelled_level);
  run(got);
  const check::Values left = expected.values(), right = got.values();
  return std::ranges::equal(left, right,
                            [](double a, double b) { return a == b || (a != a && b != b); });
}

void compare_linear(plait_dtype format, int64_t rows, int64_t n, int64_t k, check::Random& random) {
  const check::Weights weights(format, n, k, random);
  const Array x(PLAIT_BF16, {rows, 1, k}, random);
  const std::vector<int32_t> chosen(rows, 1);
  const Tensor experts(chosen.data(), PLAIT_INT32, {rows, 1});
  for (const bool is_packed : {false, true}) {
    const bool is_same = has_own_bits({rows, 1, n}, [&](const Array& out) {
      if (!is_packed) return grouped_linear(x, weights.codes, experts, {}, out, weights.scaling());
      grouped_linear(x, prepare_linear(weights.codes, weights.scaling()).tensor(), experts, {},
                     out);
    });
    if (!is_same) std::printf("%s, %ld by %ld by %ld\n", core::name_of(format), rows, n, k);
    EXPECT(is_same);
  }
}

void every_shape_of_tile_and_block(check::Random& random) {
  for (const plait_dtype format :
       {PLAIT_FP32, PLAIT_FP16, PLAIT_BF16, PLAIT_FP8_E4M3, PLAIT_UINT8}) {
    for (int64_t rows = 1; rows <= 13; ++rows)
      compare_linear(format, rows, 48, rows % 2 == 0 ? 128 : 74, random);
    compare_linear(format, 3, 77, 1100, random);
    compare_linear(format, 17, 40, 1100, random);
    compare_linear(format, 70, 290, 40, random);
    compare_linear(format, 70, 70, 1100, random);
  }
}

void every_layout_of_matmul(check::Random& random) {
  for (const plait_dtype dtype : {PLAIT_FP32, PLAIT_BF16}) {
    for (const auto [m, n, k] :
         {std::array<int64_t, 3>{1, 160, 264}, {16, 16, 1024}, {7, 24, 301}, {101, 45, 70}}) {
      const Array a(dtype, {m, k}, random), b(dtype, {k, n}, random);
      for (const int layout : {0, 1, 2}) {
        Tensor left = a, right = b;
        if (layout == 1) left.strides[0] = 1, left.strides[1] = m;
        if (layout == 2) right.strides[0] = 1, right.strides[1] = k;
        EXPECT(has_own_bits({m, n}, [&](const Array& out) { matmul(left, right, {}, out); }));
      }
    }
  }
}

// Folding a scale into FP8 must leave its zeros and NaNs alone, and give up where it cannot be
// exact.
void every_code_with_a_scale_for_each_run(check::Random& random) {
  std::vector<uint8_t> codes(32 * 64);
  for (size_t k = 0; k < codes.size(); ++k) codes[k] = static_cast<uint8_t>(k * 5 / 8);
  const Array x(PLAIT_BF16, {6, 64}, random);
  for (const uint8_t scale : {0, 94, 95, 127, 159, 160, 254, 255}) {
    const std::vector<uint8_t> scales(32 * 2, scale);
    EXPECT(has_own_bits({6, 32}, [&](const Array& out) {
      linear(x, {codes.data(), PLAIT_FP8_E4M3, {32, 64}}, {}, out,
             {Tensor(scales.data(), PLAIT_E8M0, {32, 2})});
    }));
  }
}

// A unit must give up on rows that are too small or too large for it. Each column has only
// a few codes, so that the subnormal ones are not lost beside others, and a NaN spoils few sums.
void rows_of_every_size(check::Random& random) {
  std::vector<uint8_t> codes(32 * 32);
  for (size_t k = 0; k < codes.size(); ++k) codes[k] = static_cast<uint8_t>(k / 32 * 8 + k * 3 % 8);
  const std::vector<uint8_t> scales(32 * 2, 127);
  const Tensor fp8(codes.data(), PLAIT_FP8_E4M3, {32, 32}),
      fp4(codes.data(), PLAIT_UINT8, {32, 32});
  const check::Values noise = Array(PLAIT_BF16, {6, 64}, random).values();
  for (int exponent = 0; exponent < 256; ++exponent) {
    std::vector<uint16_t> x;
    for (const double value : noise)
      x.push_back((value < 0) << 15 | exponent << 7 | (static_cast<int>(value * 1000) & 127));
    for (const int64_t rows : {1, 6}) {
      EXPECT(has_own_bits({rows, 32}, [&](const Array& out) {
        linear({x.data(), PLAIT_BF16, {rows, 32}}, fp8, {}, out,
               {Tensor(scales.data(), PLAIT_E8M0, {32, 1})});
      }));
      EXPECT(has_own_bits({rows, 32}, [&](const Array& out) {
        linear({x.data(), PLAIT_BF16, {rows, 64}}, fp4, {}, out,
               {Tensor(scales.data(), PLAIT_E8M0, {32, 2})});
      }));
    }
  }
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  if (std::string_view(cpu_info().isa) == "portable") {
    std::printf("skipped: this CPU has no level with the common bits\n");
    return kSkipped;
  }
  check::device_in_use = &devices::device(PLAIT_CPU);
  const std::string_view name = argv[1];
  modelled_level = own_level = cpu::machine().choice.permitted();
  cpu::model_avx512::install(modelled_level.kernels, modelled_level.products);
  modelled_level.bf16_product = {};
  if (name == "subnormal") own_level.bf16_product = {};  // or it might be compared with itself
  if (name != "avx512") {
    unit = unit_named(name);
    modelled_level.products = own_level.products;
    modelled_level.bf16_product = {unit.tile_rows,
                                   [](const auto& job, const auto& task, float* workspace) {
                                     const bool is_taken = unit.multiply(job, task, workspace);
                                     ++(is_taken ? taken : declined);
                                     return is_taken;
                                   }};
    EXPECT(name == "subnormal" || cpu::has_the_same_bits(unit, own_level.products));
  }
  check::Random random(1);
  every_shape_of_tile_and_block(random);
  every_layout_of_matmul(random);
  every_code_with_a_scale_for_each_run(random);
  rows_of_every_size(random);
  const std::vector<check::Result> results = check::run(PLAIT_CPU, "common_bits");
  EXPECT(!results.empty() &&
         std::ranges::all_of(results, [](const auto& each) { return each.error <= 1; }));
  EXPECT(name == "avx512" || (taken > 100 && declined > 0));
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::printf("FAILED %s\n", error.what());
  return 1;
}
