// What a plan was tuned for: everything about a call that bears on its speed.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string_view>

#include "core/calls.h"

namespace plait::tuning {

enum class Op : uint8_t {
  kMatmul,
  kMatmulAllReduce,
  kMatmulReduceScatter,
  kAllGatherMatmul,
  kAllGatherMatmulWithGatherResult,
  kStaticPre,
  kStaticPost,
  kStaticRes,
  kMhcMix,
  kMhcPost,
  kMhcWeights,
  kMhcPre,
  kMhcPostPre,
  kMhcHead,
  kLinear,
  kLinearFp8,
  kLinearFp4,
  kGroupedLinear,
  kGroupedLinearFp8,
  kGroupedLinearFp4,
};

// Operators of one family have the same knobs.
enum class Family : uint8_t { kMatmul, kReduction, kGather, kElementwise, kProjection, kLinear };

inline constexpr std::array<std::string_view, 20> kOpNames = {
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
    "all_gather_matmul_with_gather_result",
    "static_pre",
    "static_post",
    "static_res",
    "mhc_mix",
    "mhc_post",
    "mhc_weights",
    "mhc_pre",
    "mhc_post_pre",
    "mhc_head",
    "linear",
    "linear_fp8",
    "linear_fp4",
    "grouped_linear",
    "grouped_linear_fp8",
    "grouped_linear_fp4"};

constexpr std::string_view name_of(Op op) { return kOpNames[static_cast<size_t>(op)]; }

constexpr Family family_of(Op op) {
  if (op == Op::kMatmul) return Family::kMatmul;
  if (op <= Op::kMatmulReduceScatter) return Family::kReduction;
  if (op <= Op::kAllGatherMatmulWithGatherResult) return Family::kGather;
  if (op >= Op::kLinear) return Family::kLinear;
  return op <= Op::kMhcPost ? Family::kElementwise : Family::kProjection;
}

constexpr bool is_product(Op op) { return family_of(op) <= Family::kGather; }
constexpr bool is_collective(Op op) { return is_product(op) && op != Op::kMatmul; }

// A product's is that of a and then b: as they are, or transposed.
enum class Layout : uint8_t { kNN, kNT, kTN, kTT, kDense, kStrided };

inline constexpr std::array<std::string_view, 6> kLayoutNames = {"NN", "NT",    "TN",
                                                                 "TT", "dense", "strided"};

// The part of a key that must match exactly.
struct Kind {
  Op op;
  plait_dtype dtype;
  Layout layout;
  bool is_aligned;  // to 16 bytes
  int64_t threads = 0;
  int64_t ranks = 1;
  int64_t hosts = 1;

  auto operator<=>(const Kind&) const = default;
};

using Sizes = std::array<int64_t, 3>;  // as in plait_problem

struct Key {
  Kind kind;
  Sizes sizes;

  auto operator<=>(const Key&) const = default;
};

inline constexpr int64_t kTunedExperts = 8;  // that a search gives a grouped product

constexpr Op linear_op(core::WeightFormat format, bool is_grouped) {
  const int bits = core::bits_of(format);
  const int first = static_cast<int>(is_grouped ? Op::kGroupedLinear : Op::kLinear);
  return static_cast<Op>(first + (bits == 8 ? 1 : bits == 4 ? 2 : 0));
}

// Each of these leaves the threads to its caller.
Key product_key(Op op, const core::View& a, const core::View& b, int ranks = 1, int hosts = 1);
Key linear_key(const core::LinearCall& call);
Key mhc_key(Op op, const core::View& streams);

}  // namespace plait::tuning
