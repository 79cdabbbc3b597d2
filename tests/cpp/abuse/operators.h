// Every operator of the C interface that needs no group, in one form, so that a test can try all.
#pragma once

#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace abuse {

using Random = std::mt19937_64;
using Shape = std::vector<int64_t>;

template <class T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

struct Arguments {
  // fn, scale, base and norm_weight from `first` on, and `saved` if that is not negative.
  const plait_mhc_params* params(int first, int saved = -1, bool has_norm = true) {
    params_ = {params_size,   at(first),
               at(first + 1), at(first + 2),
               &variant,      has_norm ? at(first + 3) : nullptr,
               nullptr,       saved < 0 ? nullptr : at(saved)};
    return &params_;
  }
  const plait_mhc_param_grads* grads(int first, bool has_norm = true) {
    grads_ = {sizeof grads_, at(first), at(first + 1), at(first + 2),
              has_norm ? at(first + 3) : nullptr};
    return &grads_;
  }
  [[nodiscard]] const plait_tensor* at(int index) const {
    return index == missing ? nullptr : &tensors[index];
  }
  const plait_tensor* operator[](int index) const { return at(index); }

  std::vector<plait_tensor> tensors;
  int missing = -1;
  plait_variant variant = {
      sizeof variant, PLAIT_COMB_SINKHORN, PLAIT_HEAD_GATED, 3, 1e-6, 1e-6, 2, 0, 0, 0, 0};
  plait_context context = {sizeof context, nullptr, 0, nullptr, nullptr, nullptr, nullptr};
  size_t params_size = sizeof(plait_mhc_params);
  int64_t split_k = 0;
  plait_mhc_params params_{};
  plait_mhc_param_grads grads_{};
};

// A signature has a word for each tensor, and ">" before the outputs. A word's first letter is its
// type: x, y or p, which each case draws, or f for fp32, q for FP8, b for bytes, i for int32 or
// m for bool. The others are its axes. A "~" in front
// marks a result whose bits may follow the strides.
struct Operator {
  const char* name;
  const char* signature;
  plait_status (*call)(Arguments& a);
};

inline constexpr plait_linear_options kRunScales = {sizeof(plait_linear_options), 1, 32, 0, 0};

// clang-format off
inline const std::vector<Operator> kOperators = {
    {"static_pre", "xPTD pn > xBTD", [](Arguments& a) { return plait_static_pre(a[0], a[1], a[2], &a.context); }},
    {"static_post", "xBTD pn > xPTD", [](Arguments& a) { return plait_static_post(a[0], a[1], a[2], &a.context); }},
    {"static_res", "xPTD pnn > xPTD", [](Arguments& a) { return plait_static_res(a[0], a[1], a[2], &a.context); }},
    {"mhc_weights", "xBTnD pRW y3 pR > fBTn fBTn fBTnn", [](Arguments& a) {
       return plait_mhc_weights(a[0], a.params(1, -1, false), a[4], a[5], a[6], &a.context); }},
    {"mhc_mix", "xBTnD pBTn > xBTD", [](Arguments& a) { return plait_mhc_mix(a[0], a[1], a[2], &a.context); }},
    {"mhc_pre", "xTnD pRW f3 yR yD > xTD fTn fTnn fTS", [](Arguments& a) {
       return plait_mhc_pre(a[0], a.params(1, 8), a[5], a[6], a[7], &a.context); }},
    {"mhc_post", "yBTD xBTnD pBTn pBTnn > xBTnD", [](Arguments& a) {
       return plait_mhc_post(a[0], a[1], a[2], a[3], a[4], &a.context); }},
    {"mhc_post_pre", "yTD xTnD fTn pTnn pRW p3 fR pD > xTnD xTD fTn fTnn", [](Arguments& a) {
       return plait_mhc_post_pre(a[0], a[1], a[2], a[3], a.params(4), a[8], a[9], a[10], a[11], &a.context); }},
    {"mhc_delayed_post_pre", "yTD xTnD pTn fTn pTnn pRW p3 fR pD > xTnD xTD fTn fTn fTnn", [](Arguments& a) {
       return plait_mhc_delayed_post_pre(a[0], a[1], a[2], a[3], a[4], a.params(5), a[9], a[10], a[11], a[12], a[13], &a.context); }},
    {"stream_norm", "xBTnD pnD > xBTnD", [](Arguments& a) { return plait_stream_norm(a[0], a[1], 1e-6, a[2], &a.context); }},
    {"stream_norm_backward", "xTnD xTnD pnD > xTnD pnD", [](Arguments& a) {
       return plait_stream_norm_backward(a[0], a[1], a[2], 1e-6, a[3], a[4], &a.context); }},
    {"gated_mix", "xBTnD xBTnD > xBTD", [](Arguments& a) { return plait_gated_mix(a[0], a[1], a[2], &a.context); }},
    {"gated_mix_backward", "xTD xTnD xTnD > xTnD xTnD", [](Arguments& a) {
       return plait_gated_mix_backward(a[0], a[1], a[2], a[3], a[4], &a.context); }},
    {"mhc_head", "xBTnD pnW p1 pn yD > xBTD", [](Arguments& a) { return plait_mhc_head(a[0], a.params(1), a[5], &a.context); }},
    {"sinkhorn", "xBTnn > fBTnn", [](Arguments& a) { return plait_sinkhorn(a[0], &a.variant, a[1], &a.context); }},
    {"matmul", "xBTD xDN fN > xBTN", [](Arguments& a) { return plait_matmul(a[0], a[1], a[2], a[3], a.split_k, &a.context); }},
    {"matmul", "xTD xDN xN > fTN", [](Arguments& a) { return plait_matmul(a[0], a[1], a[2], a[3], a.split_k, &a.context); }},
    {"matmul", "xBTD xBDN fN > xBTN", [](Arguments& a) { return plait_matmul(a[0], a[1], a[2], a[3], a.split_k, &a.context); }},
    {"linear", "xBTD yND pN > pBTN", [](Arguments& a) { return plait_linear(a[0], a[1], a[2], nullptr, nullptr, a[3], &a.context); }},
    {"linear", "xTD qND fN1 > xTN", [](Arguments& a) { return plait_linear(a[0], a[1], nullptr, a[2], nullptr, a[3], &a.context); }},
    {"grouped_linear", "xT1E bnND iTB pnN bnNG > xTBN", [](Arguments& a) {
       return plait_grouped_linear(a[0], a[1], a[2], a[3], a[4], &kRunScales, a[5], &a.context); }},
    {"linear_backward", "yTN xTD pND pN > xTD pND pN", [](Arguments& a) {
       return plait_linear_backward(a[0], a[1], a[2], a[3], nullptr, nullptr, a[4], a[5], a[6], &a.context); }},
    {"grouped_linear_backward", "xTBN xTBE bnND iTB pnN bnNG > xTBE pnN", [](Arguments& a) {
       return plait_grouped_linear_backward(a[0], a[1], a[2], a[3], a[4], a[5], &kRunScales, a[6], nullptr, a[7], &a.context); }},
    {"attention", "xBnTD xB1ND xB1Nn mB1TN pn > xBnTn", [](Arguments& a) {
       return plait_attention(a[0], a[1], a[2], a[3], a[4], 1, 9, 0.3, a[5], &a.context); }},
    {"attention", "x1BTn x1BNn x1BND yBTN > x1BTD", [](Arguments& a) {
       return plait_attention(a[0], a[1], a[2], a[3], nullptr, 0, 0, 0.3, a[4], &a.context); }},
    {"activation", "xBTD > xBTD", [](Arguments& a) { return plait_activation(a[0], PLAIT_SILU, a[1], &a.context); }},
    {"rms_norm", "xBTD pD > xBTD", [](Arguments& a) { return plait_rms_norm(a[0], a[1], 1e-6, a[2], &a.context); }},
    {"rms_norm_backward", "xBTD xBTD pD > xBTD pD", [](Arguments& a) {
       return plait_rms_norm_backward(a[0], a[1], a[2], 1e-6, a[3], a[4], &a.context); }},
    {"static_pre_backward", "xBTD xPTD pn > xPTD ~pn", [](Arguments& a) {
       return plait_static_pre_backward(a[0], a[1], a[2], a[3], a[4], &a.context); }},
    {"static_post_backward", "xPTD xBTD pn > xBTD ~pn", [](Arguments& a) {
       return plait_static_post_backward(a[0], a[1], a[2], a[3], a[4], &a.context); }},
    {"static_res_backward", "xPTD xPTD pnn > xPTD ~pnn", [](Arguments& a) {
       return plait_static_res_backward(a[0], a[1], a[2], a[3], a[4], &a.context); }},
    {"mhc_weights_backward", "fTn fTn fTnn xTnD pRW p3 pR fTS > xTnD pRW p3 pR", [](Arguments& a) {
       return plait_mhc_weights_backward(a[0], a[1], a[2], a[3], a.params(4, 7, false), a[8], a.grads(9, false), &a.context); }},
    {"mhc_mix_backward", "xTD xTnD pTn > xTnD pTn", [](Arguments& a) {
       return plait_mhc_mix_backward(a[0], a[1], a[2], a[3], a[4], &a.context); }},
    {"mhc_pre_backward", "xTD fTn fTnn xTnD pRW f3 yR yD fTS > xTnD pRW f3 yR yD", [](Arguments& a) {
       return plait_mhc_pre_backward(a[0], a[1], a[2], a[3], a.params(4, 8), a[9], a.grads(10), &a.context); }},
    {"mhc_post_backward", "xTnD yTD xTnD pTn pTnn > yTD xTnD pTn pTnn", [](Arguments& a) {
       return plait_mhc_post_backward(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], &a.context); }},
    {"mhc_post_pre_backward", "xTnD xTD fTn fTnn yTD xTnD fTn fTnn pRW p3 pR pD fTS xTnD > yTD xTnD fTn fTnn pRW p3 pR pD", [](Arguments& a) {
       return plait_mhc_post_pre_backward(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a.params(8, 12), a[13],
                                          a[14], a[15], a[16], a[17], a.grads(18), &a.context); }},
    {"mhc_head_backward", "xTD xTnD pnW p1 pn yD fTH > xTnD pnW p1 pn yD", [](Arguments& a) {
       return plait_mhc_head_backward(a[0], a[1], a.params(2, 6), a[7], a.grads(8), &a.context); }},
    {"sinkhorn_backward", "fTnn xTnn > xTnn", [](Arguments& a) {
       return plait_sinkhorn_backward(a[0], a[1], &a.variant, a[2], &a.context); }},
};
// clang-format on

struct Operand {
  plait_dtype dtype;
  Shape shape;
  bool is_output;
  bool follows_strides;
  bool may_be_expanded;  // which nothing that a call has written can be
};

// The sizes B, T, n, D and N.
using Sizes = std::map<char, int64_t>;

inline Sizes draw_sizes(Random& random) {
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % most) + 1; };
  const int64_t n = one_of<int64_t>(random, {1, 2, 3, 4, 4, 4, 4, 5, 9});
  return {{'B', up_to(2)},
          {'T', one_of<int64_t>(random, {1, up_to(4), up_to(19)})},
          {'n', n},
          {'D', n > 5 ? up_to(20)
                      : one_of<int64_t>(random, {up_to(40), 16 * up_to(4), 500 + up_to(40)})},
          {'N', one_of<int64_t>(random, {up_to(40), 8 * up_to(5), 250 + up_to(20)})}};
}

inline std::vector<Operand> operands_of(const Operator& op, Sizes sizes, Random& random) {
  const auto times = [&](char a, char b) {
    return static_cast<int64_t>(static_cast<uint64_t>(sizes[a]) * sizes[b]);
  };
  sizes.insert({{'1', 1},
                {'3', 3},
                {'P', times('B', 'n')},
                {'W', times('n', 'D')},
                {'R', times('n', 'n') + 2 * sizes['n']},
                {'H', sizes['n'] + 1}});
  sizes['2'] = 2;
  sizes['E'] = times('2', 'D');
  sizes['G'] = (sizes['D'] + 15) / 16;
  sizes['S'] = sizes['R'] + 1;
  std::map<char, plait_dtype> types = {{'f', PLAIT_FP32},
                                       {'q', PLAIT_FP8_E4M3},
                                       {'b', PLAIT_UINT8},
                                       {'i', PLAIT_INT32},
                                       {'m', PLAIT_BOOL}};
  for (const char letter : {'x', 'y', 'p'})
    types[letter] = one_of(random, {PLAIT_FP32, PLAIT_FP16, PLAIT_BF16});
  std::vector<Operand> operands;
  bool is_output = false;
  std::istringstream words(op.signature);
  for (std::string word; words >> word; is_output |= word == ">") {
    if (word == ">") continue;
    const size_t first = word[0] == '~' ? 1 : 0;
    operands.push_back({types[word[first]],
                        {},
                        is_output,
                        first == 1,
                        !is_output && word.find_first_of("SH") == word.npos});
    for (const char axis : word.substr(first + 1)) operands.back().shape.push_back(sizes[axis]);
  }
  return operands;
}

}  // namespace abuse
