// Checked operator calls, as the ops layer hands them to a back end. The leading axes of every
// per-token view are the tokens. A view that does not apply to a call is left out.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace plait::core {

struct Variant {
  plait_comb comb;
  plait_head head;
  int64_t iterations;
  float eps;
  float rms_eps;
  float post_gain;
  float post_eps;
};

struct Norm {
  View weight;
  float eps = 0;
};

// u = sum over i of pre[i] * x[i], then the norm. Without pre, the streams' mean.
struct MixCall {
  View x, pre, u;
  Norm norm;
};

// out[j] = post[j] * y + sum over i of comb[i, j] * x[i]. Either term may be absent; x without
// comb means the identity.
struct PostCall {
  View y, x, post, comb, out;
};

// The weights of x, and its mix. Whichever results are present are computed.
struct PreCall {
  View x, fn, scale, base;
  Variant variant{};
  Norm norm;
  View pre, post, comb, u;
};

struct SinkhornCall {
  View logits, comb;
  Variant variant{};
};

}  // namespace plait::core
