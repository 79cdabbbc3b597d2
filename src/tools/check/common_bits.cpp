// Every operator gives the recorded bits, whichever of AVX2, AVX-512, AMX and NEON runs it.
#include <bit>
#include <cmath>
#include <map>
#include <string_view>

#include "check/layer.h"
#include "check/report.h"
#include "check/weights.h"

namespace plait::check {
namespace {

// A change to the order of a sum changes these. A failure's label has the new value.
constexpr std::pair<std::string_view, uint32_t> kRecorded[] = {
    {"static", 0x973479fd},
    {"mhc_post_pre", 0xd7d7d21a},
    {"mhc_post_pre_backward", 0xe5f331d5},
    {"mhc_post_backward", 0x9c775d42},
    {"mhc_mix", 0xfb36b274},
    {"mhc_head", 0x76988717},
    {"mhc_delayed_post_pre", 0xed369c38},
    {"stream_norm", 0x4d47ccd1},
    {"gated_mix", 0xf676fc82},
    {"sinkhorn", 0x97c1e5fd},
    {"rms_norm", 0xdd8d3008},
    {"matmul", 0xf2f3ac83},
    {"matmul of bf16", 0xebedab1e},
    {"linear", 0x283eafe7},
    {"linear of bf16", 0xe64559ce},
    {"attention", 0x9f68f518},
    {"activation", 0x0f50ead4},
};

// A hash of each operator's results so far, by FNV-1a.
class Hashes {
 public:
  template <class... Arrays>
  void add(const std::string& name, const Arrays&... arrays) {
    uint32_t& hash = hashes_.try_emplace(name, 2166136261).first->second;
    (add_values(hash, arrays), ...);
  }

  [[nodiscard]] uint32_t of(std::string_view name) const { return hashes_.at(std::string(name)); }

 private:
  static void add_values(uint32_t& hash, const OptionalArray& array) {
    for (const double value : array ? array->values() : Values{}) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
      for (int shift = 0; shift < 32; shift += 8) hash = (hash ^ (bits >> shift & 255)) * 16777619;
    }
  }

  std::map<std::string, uint32_t> hashes_;
};

void hash_dynamic(Hashes& hashes, const Setup& setup, Random& random) {
  const State in(setup, random);
  const State incoming(setup, random);
  const Parameters parameters(setup, setup.has_comb() ? 3 : 2, random);
  MhcParams params = parameters.params(true);
  const Array saved(PLAIT_FP32, {setup.tokens, parameters.rows + 1});
  params.saved = saved;
  const State out = post_pre(setup, in, params);
  hashes.add("mhc_post_pre", out.x, out.row, out.post, out.comb);

  const State grad(setup);
  const Array fn = like(parameters.fn), scale = like(parameters.scale);
  const Array base = like(parameters.base), norm = like(parameters.norm_weight);
  mhc_post_pre_backward(incoming.x, incoming.row, incoming.post, incoming.comb, in.row, in.x,
                        in.post, in.comb, params, out.x, grad.row, grad.x, grad.post, grad.comb,
                        {fn, scale, base, norm});
  hashes.add("mhc_post_pre_backward", grad.x, grad.row, grad.post, grad.comb, fn, scale, base,
             norm);

  mhc_post_backward(incoming.x, in.row, in.x, in.post, in.comb, grad.row, grad.x, grad.post,
                    grad.comb);
  hashes.add("mhc_post_backward", grad.x, grad.row, grad.post, grad.comb);
  mhc_mix(in.x, in.post, out.row);
  mhc_mix_backward(incoming.row, in.x, in.post, grad.x, grad.post);
  hashes.add("mhc_mix", out.row, grad.x, grad.post);
  rms_norm(in.row, parameters.norm_weight, 1e-6, out.row);
  rms_norm_backward(incoming.row, in.row, parameters.norm_weight, 1e-6, grad.row, norm);
  hashes.add("rms_norm", out.row, grad.row, norm);
  const Array pre = like(in.post), grad_pre = like(in.post);
  mhc_delayed_post_pre(in.row, in.x, incoming.post, in.post, in.comb, params, out.x, out.row, pre,
                       out.post, out.comb);
  mhc_delayed_post_pre_backward(incoming.x, incoming.row, in.post, incoming.post, incoming.comb,
                                in.row, in.x, incoming.post, in.post, in.comb, params, out.x,
                                grad.row, grad.x, grad_pre, grad.post, grad.comb, {.fn = fn});
  hashes.add("mhc_delayed_post_pre", out.row, pre, grad.x, grad_pre, fn);
  const Array grad_gains(setup.dtype, {setup.streams, setup.width});
  const Tensor gains = incoming.x.view(grad_gains.shape());
  stream_norm(in.x, gains, 1e-6, out.x);
  stream_norm_backward(incoming.x, in.x, gains, 1e-6, grad.x, grad_gains);
  hashes.add("stream_norm", out.x, grad.x, grad_gains);
  gated_mix(in.x, incoming.x, out.row);
  gated_mix_backward(incoming.row, in.x, incoming.x, grad.x, out.x);
  hashes.add("gated_mix", out.row, grad.x, out.x);
  if (in.comb && out.comb && incoming.comb && grad.comb) {
    sinkhorn(*in.comb, parameters.variant, *out.comb);
    sinkhorn_backward(*incoming.comb, *in.comb, parameters.variant, *grad.comb);
    hashes.add("sinkhorn", out.comb, grad.comb);
  }

  const Parameters head(setup, 1, random);
  params = head.params();
  const Array head_saved(PLAIT_FP32, {setup.tokens, head.rows + 1});
  params.saved = head_saved;
  mhc_head(in.x, params, out.row);
  const Array head_fn = like(head.fn);
  mhc_head_backward(incoming.row, in.x, params, grad.x, {.fn = head_fn});
  hashes.add("mhc_head", out.row, grad.x, head_fn);
}

void hash_static(Hashes& hashes, plait_dtype dtype, Random& random) {
  const Array x(dtype, {15, 555}, random);
  const Array y(dtype, {5, 555}, random);
  const Array h(PLAIT_FP32, {3}, random);
  const Array mixing(PLAIT_FP32, {3, 3}, random);
  const Array streams = like(x), row = like(y), grad_h = like(h), grad_mixing = like(mixing);
  static_pre(x, h, row);
  static_pre_backward(y, x, h, streams, grad_h);
  hashes.add("static", row, streams, grad_h);
  static_post(y, h, streams);
  static_post_backward(x, y, h, row, grad_h);
  hashes.add("static", row, streams, grad_h);
  static_res(x, mixing, streams);
  hashes.add("static", streams);
  static_res_backward(x, x, mixing, streams, grad_mixing);
  hashes.add("static", streams, grad_mixing);
}

// With the smaller deviations, operands or their products are subnormal.
void hash_products(Hashes& hashes, plait_dtype dtype, double deviation, Random& random) {
  constexpr int64_t kN = 37, kK = 1101;
  const std::string type = dtype == PLAIT_BF16 ? " of bf16" : "";
  const Array b(dtype, {kK, kN}, random, deviation < 1e-30 ? 1e20 : deviation);
  for (const int64_t rows : {1, 7}) {
    const Array a(dtype, {rows, kK}, random, deviation);
    const Array out(PLAIT_FP32, {rows, kN});
    matmul(a, b, std::nullopt, out);
    hashes.add("matmul" + type, out);
  }
  const Array x(dtype, {7, 1, kK - 1}, random, deviation);
  const Array grad_out(dtype, {7, 1, kN}, random);
  const std::array<int32_t, 7> chosen = {0, 0, 0, 1, 0, 0, 0};
  const Tensor experts(chosen.data(), PLAIT_INT32, {7, 1});
  for (const plait_dtype format : {dtype, PLAIT_FP8_E4M3, PLAIT_UINT8}) {
    const Weights weights(format, kN, kK - 1, random);
    const Array out(PLAIT_FP32, grad_out.shape()), grad_x = like(x);
    OptionalArray grad_weights;
    if (format == dtype) grad_weights = like(weights.codes);
    grouped_linear(x, weights.codes, experts, std::nullopt, out, weights.scaling());
    grouped_linear_backward(grad_out, x, weights.codes, experts, std::nullopt, grad_x, grad_weights,
                            std::nullopt, weights.scaling());
    hashes.add("linear" + type, out, grad_x, grad_weights);
  }
}

void hash_layers(Hashes& hashes, plait_dtype dtype, Random& random) {
  const Array q(dtype, {1, 2, 19, 40}, random);
  const Array k(dtype, {1, 1, 150, 40}, random);
  const Array v(dtype, k.shape(), random);
  const Array sinks(PLAIT_FP32, {2}, random);
  const Array out = like(q);
  attention(q, k, v, 0.2, out, {.sinks = sinks, .causal = true, .window = 140});
  hashes.add("attention", out);
  const Array x(dtype, q.shape(), random, 3);
  for (const auto function :
       {PLAIT_SIGMOID, PLAIT_SILU, PLAIT_GELU_TANH, PLAIT_SOFTPLUS, PLAIT_EXP}) {
    activation(x, function, out);
    hashes.add("activation", out);
  }
}

}  // namespace

void check_common_bits(Report& report) {
  const std::string_view level = cpu_info().isa;
  if (device_in_use->kind() != PLAIT_CPU || level == "portable") return;
  Random random(8);
  Hashes hashes;
  for (const plait_dtype dtype : kDtypes) {
    hash_dynamic(hashes, {13, 4, 1061, dtype}, random);
    hash_dynamic(hashes, {1, 4, 1100, dtype, "hy4", dtype, dtype}, random);
    hash_dynamic(hashes, {50, 3, 53, dtype, "paper"}, random);
    hash_static(hashes, dtype, random);
    hash_layers(hashes, dtype, random);
    hash_products(hashes, dtype, 1, random);
  }
  for (const plait_dtype dtype : {PLAIT_FP32, PLAIT_BF16}) {
    for (const double deviation : {1e-20, 1e-38}) hash_products(hashes, dtype, deviation, random);
  }
  for (const auto& [name, recorded] : kRecorded) {
    report.begin(name, " hashes to 0x", std::hex, hashes.of(name));
    report.expect("the same bits as on other CPUs", hashes.of(name) == recorded);
  }
}

}  // namespace plait::check
