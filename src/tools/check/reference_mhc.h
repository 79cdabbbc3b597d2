// mHC as plain float64 loops, one token at a time: the definition that the kernels are held to.
// The static operators are `mix` and `post` with the same weights for every token.
#pragma once

#include <cstddef>
#include <vector>

#include "plait/plait.h"

namespace plait::reference {

// Row-major: x is [n, D], fn is [rows, n*D], and comb is [source, target].
using Values = std::vector<double>;

struct Weights {
  Values pre, post, comb;
};

// fn's row count says which of post and comb there are.
Weights weights(const Values& x, size_t n, const Values& fn, const Values& scale,
                const Values& base, const plait_variant& variant);

Values sinkhorn(const Values& logits, size_t n, const plait_variant& variant);

Values mix(const Values& x, const Values& pre);

// An empty comb is the identity.
Values post(const Values& y, const Values& x, const Values& post, const Values& comb);

Values normalise(const Values& u, const Values& weight, double eps);

}  // namespace plait::reference
