#include "search/workload.h"

#include <cmath>
#include <random>

#include "core/cores.h"
#include "core/error.h"
#include "core/range.h"
#include "cuda/backend.h"

namespace plait::tuning {

using core::Shape;

double Workload::Array::bytes() const {
  auto total = static_cast<double>(core::size_of(tensor.dtype));
  for (int axis = 0; axis < tensor.rank; ++axis) total *= static_cast<double>(tensor.shape[axis]);
  return total;
}

Workload::Workload(const Problem& problem, plait_group* group, const plait_executor* executor)
    : problem_(problem),
      device_(devices::device(problem.device.kind)),
      selection_(device_.select(problem.device.index)),
      context_{sizeof context_, executor, 0, nullptr, nullptr, nullptr, nullptr},
      call_(is_product(problem.op)         ? product_call(group)
            : problem.op >= Op::kLinear    ? linear_call()
            : problem.op <= Op::kStaticRes ? static_call()
                                           : dynamic_call()) {}

const plait_tensor* Workload::input(const Shape& shape, plait_dtype dtype, double deviation) {
  plait_tensor tensor = plait_dense(nullptr, dtype, shape.size(), shape.begin());
  tensor.device = problem_.device.kind;
  tensor.device_index = problem_.device.index;
  arrays_.push_back({tensor, deviation});
  return &arrays_.back().tensor;
}

const plait_tensor* Workload::matrix(int64_t rows, int64_t columns, bool is_transposed,
                                     double deviation) {
  input({rows, columns}, problem_.dtype, deviation);
  plait_tensor& tensor = arrays_.back().tensor;
  if (is_transposed) {
    tensor.strides[0] = 1;
    tensor.strides[1] = rows;
  }
  return &tensor;
}

Workload::Call Workload::product_call(plait_group* group) {
  const auto [m, k, n] = problem_.sizes;
  const Op op = problem_.op;
  const auto* const a = matrix(m, k, problem_.transpose_a, 1);
  const auto* const b = matrix(k, n, problem_.transpose_b, 1 / std::sqrt(k));
  int64_t rows = family_of(op) == Family::kGather ? m * problem_.ranks : m;
  if (op == Op::kMatmulReduceScatter) {
    plait_group_info info = {sizeof info, 0, 1, 1, 1};
    plait_group_get_info(group, &info);
    rows = length(core::share_of(m, info.size, info.rank));
  }
  const auto* const out = result({rows, n}, problem_.dtype);
  const auto* const gathered =
      op == Op::kAllGatherMatmulWithGatherResult ? result({rows, k}, problem_.dtype) : nullptr;
  return [=, context = &context_] {
    if (op == Op::kMatmul) return plait_matmul(a, b, nullptr, out, 0, context);
    if (op == Op::kMatmulAllReduce)
      return plait_matmul_all_reduce(a, b, nullptr, out, group, context);
    if (op == Op::kMatmulReduceScatter)
      return plait_matmul_reduce_scatter(a, b, nullptr, out, group, context);
    return plait_all_gather_matmul(a, b, nullptr, PLAIT_EQUAL_SHARES, out, gathered, group,
                                   context);
  };
}

// Quantised weights have the published blocks: 128 by 128 for FP8, and 32 along K for MXFP4.
Workload::Call Workload::linear_call() {
  const auto [m, k, n] = problem_.sizes;
  const bool is_fp8 = name_of(problem_.op).ends_with("fp8");
  const bool is_fp4 = name_of(problem_.op).ends_with("fp4");
  const bool is_grouped = problem_.op >= Op::kGroupedLinear;
  const Shape stack = is_grouped ? Shape{kTunedExperts} : Shape{};
  const Shape rows = is_grouped ? Shape{m, kTunedExperts} : Shape{m};
  const auto* const x = input(rows + Shape{k}, problem_.dtype);
  const auto* const stored = input(stack + Shape{n, is_fp4 ? k / 2 : k},
                                   is_fp8   ? PLAIT_FP8_E4M3
                                   : is_fp4 ? PLAIT_UINT8
                                            : problem_.dtype,
                                   1 / std::sqrt(k));
  const plait_tensor* scales = nullptr;
  plait_linear_options options = {sizeof options, 0, 0, 0, 0};
  if (is_fp8 || is_fp4) {
    options.block_rows = is_fp8 ? 128 : 1;
    options.block_columns = is_fp8 ? 128 : 32;
    scales = input(stack + Shape{core::divide_up(n, options.block_rows),
                                 core::divide_up(k, options.block_columns)},
                   PLAIT_E8M0);
  }
  const auto* const out = result(rows + Shape{n}, problem_.dtype);
  // The runtime's weights are packed. The first call packs these, as they are empty until then.
  return
      [=, tokens = m, context = &context_, packed = std::shared_ptr<plait_prepared>()]() mutable {
        if (plait_prepared* made = nullptr; !packed) {
          if (const plait_status status =
                  plait_prepare_linear(stored, scales, &options, &made, context))
            return status;
          packed.reset(made, plait_prepared_free);
        }
        const plait_tensor* const weight = plait_prepared_tensor(packed.get());
        if (!is_grouped) return plait_linear(x, weight, nullptr, nullptr, nullptr, out, context);
        static constexpr std::array<int32_t, kTunedExperts> kEach = {0, 1, 2, 3, 4, 5, 6, 7};
        plait_tensor experts =
            plait_dense(kEach.data(), PLAIT_INT32, 2, std::array{tokens, kTunedExperts}.data());
        experts.strides[0] = 0;
        return plait_grouped_linear(x, weight, &experts, nullptr, nullptr, nullptr, out, context);
      };
}

Workload::Call Workload::static_call() {
  const auto [batch, n, width] = problem_.sizes;
  const Op op = problem_.op;
  const auto* const in = input({op == Op::kStaticPost ? batch : batch * n, width}, problem_.dtype);
  const auto* const h = input(op == Op::kStaticRes ? Shape{n, n} : Shape{n}, PLAIT_FP32);
  const auto* const out = result({op == Op::kStaticPre ? batch : batch * n, width}, problem_.dtype);
  const auto function = op == Op::kStaticPre    ? plait_static_pre
                        : op == Op::kStaticPost ? plait_static_post
                                                : plait_static_res;
  return [=, context = &context_] { return function(in, h, out, context); };
}

Workload::Call Workload::dynamic_call() {
  const auto [tokens, n, width] = problem_.sizes;
  const Op op = problem_.op;
  const plait_dtype dtype = problem_.dtype;
  const Shape streams = {tokens, n, width};
  const Shape row = {tokens, width};
  const Shape gates = {tokens, n};
  const Shape square = {tokens, n, n};
  const bool has_post = op == Op::kMhcPost || op == Op::kMhcPostPre;
  const bool has_weights = op == Op::kMhcWeights || op == Op::kMhcPre || op == Op::kMhcPostPre;
  const auto* const x = input(streams, dtype);
  const auto* const y = has_post ? input(row, dtype) : nullptr;
  const auto* const gate = input(gates, PLAIT_FP32);
  const auto* const comb = has_post ? input(square, PLAIT_FP32, 0.5) : nullptr;
  const auto* const out = has_post ? result(streams, dtype) : nullptr;
  const auto* const u = op == Op::kMhcPost || op == Op::kMhcWeights ? nullptr : result(row, dtype);
  const auto* const new_pre = op == Op::kMhcWeights ? result(gates, PLAIT_FP32) : nullptr;
  const auto* const new_post = has_weights ? result(gates, PLAIT_FP32) : nullptr;
  const auto* const new_comb = has_weights ? result(square, PLAIT_FP32) : nullptr;
  if (family_of(op) == Family::kProjection) {
    const int64_t logits = has_weights ? n * (n + 2) : n;
    params_.struct_size = sizeof params_;
    params_.fn = input({logits, n * width}, PLAIT_FP32, 1 / std::sqrt(n * width));
    params_.scale = input({has_weights ? 3 : 1}, PLAIT_FP32);
    params_.base = input({logits}, PLAIT_FP32);
  }
  return [=, params = &params_, context = &context_] {
    if (op == Op::kMhcMix) return plait_mhc_mix(x, gate, u, context);
    if (op == Op::kMhcPost) return plait_mhc_post(y, x, gate, comb, out, context);
    if (op == Op::kMhcWeights)
      return plait_mhc_weights(x, params, new_pre, new_post, new_comb, context);
    if (op == Op::kMhcPre) return plait_mhc_pre(x, params, u, new_post, new_comb, context);
    if (op == Op::kMhcHead) return plait_mhc_head(x, params, u, context);
    return plait_mhc_post_pre(y, x, gate, comb, params, out, u, new_post, new_comb, context);
  };
}

void Workload::require_room(int host_ranks) const {
  double arrays = 0;
  double copies = 0;
  for (const Array& array : arrays_) {
    arrays += array.bytes();
    copies += array.deviation == 0 || problem_.op >= Op::kLinear ? array.bytes() : 0;
  }
  const auto require_bytes = [&](double needed, int64_t present, const char* where) {
    // Others need some too.
    core::require(needed <= 0.9 * static_cast<double>(present), name_of(problem_.op),
                  " on the sizes ", Shape(problem_.sizes.data(), 3), " needs ",
                  std::ceil(needed / 1e8) / 10, " GB of memory, and ", where, " has ",
                  std::floor(static_cast<double>(present) / 1e8) / 10, " GB");
  };
  const bool is_gpu = problem_.device.kind == PLAIT_CUDA;
  if (is_gpu)
    require_bytes(arrays, cuda::machine().gpus[problem_.device.index].memory_bytes, "the GPU");
  require_bytes(((is_gpu ? 0 : arrays) + copies) * host_ranks, core::usable_memory(), "this host");
}

void Workload::fill(unsigned seed) {
  // A prime, so that the values do not repeat from row to row.
  constexpr int64_t kPeriod = 8191;
  std::minstd_rand random(seed + 1);
  std::uniform_real_distribution<float> uniform(-1.7F, 1.7F);
  for (Array& array : arrays_) {
    const auto bytes = static_cast<size_t>(array.bytes());
    array.memory = device_.allocate(std::max<size_t>(bytes, 1));
    if (!array.memory) throw std::bad_alloc();
    auto* const data = static_cast<std::byte*>(array.tensor.data = array.memory.get());
    if (device_.kind() == PLAIT_CPU) plait_advise_huge_pages(data, bytes);
    const auto repeat = [&]<class T>(const std::vector<T>& values) {
      size_t done = std::min(bytes, kPeriod * sizeof(T));
      device_.copy(data, values.data(), done);
      for (; done < bytes; done *= 2) device_.copy(data + done, data, std::min(done, bytes - done));
    };
    if (!core::is_storage_type(array.tensor.dtype)) {
      // Scales near 2^-12, and codes that are not FP8's NaN.
      std::vector<uint8_t> codes(kPeriod);
      for (uint8_t& code : codes)
        code = array.tensor.dtype == PLAIT_E8M0 ? 114 + random() % 3 : random() & 0xf7;
      repeat(codes);
      continue;
    }
    core::with_type(array.tensor.dtype, [&]<class T>() {
      std::vector<T> values(kPeriod);
      for (T& value : values) value = core::from_float<T>(uniform(random) * array.deviation);
      repeat(values);
    });
  }
}

double Workload::run(int64_t calls) const {
  const devices::Mark start = device_.mark();
  for (int64_t call = 0; call < calls; ++call) {
    if (const plait_status status = call_(); status != PLAIT_OK)
      core::fail(status, plait_last_error());
  }
  return device_.milliseconds_between(start, device_.mark()) / 1e3 / static_cast<double>(calls);
}

void Workload::spoil_results() const {
  for (const Array& array : arrays_) {
    if (array.deviation == 0)
      device_.fill(array.tensor.data, 0xff, static_cast<size_t>(array.bytes()));
  }
}

void Workload::expect_these_results() {
  for (Array& array : arrays_) {
    array.expected.resize(array.deviation == 0 ? static_cast<size_t>(array.bytes()) : 0);
    device_.copy(array.expected.data(), array.tensor.data, array.expected.size());
  }
}

bool Workload::has_expected_results() const {
  return std::ranges::all_of(arrays_, [&](const Array& array) {
    return device_.holds(array.tensor.data, array.expected.data(), array.expected.size());
  });
}

}  // namespace plait::tuning
