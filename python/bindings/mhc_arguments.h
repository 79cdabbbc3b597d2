// The mHC operators' arguments, from Python's form to C's.
#pragma once

#include <nanobind/stl/array.h>

#include <algorithm>
#include <array>
#include <optional>

#include "call.h"

namespace plait::python {

// A variant's fields in the order of plait_variant. Torch's schemas can carry a list of floats.
using VariantFields = std::array<double, 7>;

inline plait_variant variant_from(const VariantFields& fields) {
  const auto whole = [&](size_t index) {
    return static_cast<int32_t>(std::max(-2e9, std::min(2e9, fields[index])));
  };
  return {sizeof(plait_variant),
          static_cast<plait_comb>(whole(0)),
          static_cast<plait_head>(whole(1)),
          whole(2),
          fields[3],
          fields[4],
          fields[5],
          fields[6]};
}

// The streams [..., n, D], and the shapes that follow from them.
struct Streams {
  Streams(Call& call, const char* name, nb::handle array) : tensor(call.input(name, array)) {
    const MaybeShape shape = shape_of(tensor);
    if (!shape || shape->size() < 2 || (*shape)[-2] > PLAIT_MAX_STREAMS) return;
    all = shape;
    row = shape->first(shape->size() - 2) + Shape{(*shape)[-1]};
    gates = shape->first(shape->size() - 1);
    matrix = *gates + Shape{(*shape)[-2]};
  }

  const plait_tensor* tensor;
  MaybeShape all, row, gates, matrix;
};

// Points into itself, so it stays where it was made.
class Params {
 public:
  Params(Call& call, nb::handle fn, nb::handle scale, nb::handle base, const VariantFields& variant,
         nb::handle norm_weight, std::optional<double> norm_eps)
      : variant_(variant_from(variant)),
        norm_eps_(norm_eps),
        params_{sizeof(plait_mhc_params),
                call.weights("fn", fn),
                call.optional("scale", scale),
                call.optional("base", base),
                &variant_,
                call.optional("norm_weight", norm_weight),
                detail::pointer(norm_eps_),
                nullptr} {}
  Params(const Params&) = delete;
  Params& operator=(const Params&) = delete;
  ~Params() = default;

  [[nodiscard]] const plait_mhc_params* get() const { return &params_; }

  Result comb(Call& call, const Streams& x) const {
    return variant_.comb == PLAIT_COMB_IDENTITY ? Result{} : call.result(x.matrix, PLAIT_FP32);
  }

  // The gradient of an identity is an empty stand-in, if anything.
  const plait_tensor* grad_comb(Call& call, nb::handle gradient) const {
    return variant_.comb == PLAIT_COMB_IDENTITY ? nullptr : call.optional("grad_comb", gradient);
  }

  // Makes the array in which a forward call leaves what its backward call needs.
  nb::object save(Call& call, const Streams& x) {
    const plait_tensor* const fn = params_.fn;
    constexpr int64_t kMostRows = PLAIT_MAX_STREAMS * (PLAIT_MAX_STREAMS + 2);
    if (!x.gates || fn == nullptr || fn->rank != 2 || fn->shape[0] > kMostRows) return nb::none();
    Shape shape = *x.gates;
    shape[-1] = fn->shape[0] + 1;
    const Result saved = call.result(shape, PLAIT_FP32);
    params_.saved = saved.tensor;
    return saved.array;
  }

  void restore(Call& call, nb::handle saved) {
    if (params_.fn != nullptr) params_.saved = call.input("saved", saved);
  }

 private:
  plait_variant variant_;
  std::optional<double> norm_eps_;
  plait_mhc_params params_;
};

}  // namespace plait::python
