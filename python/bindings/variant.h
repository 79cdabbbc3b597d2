// A variant as Python holds it: a list of floats, which torch's schemas can carry.
#pragma once

#include <algorithm>
#include <array>

#include "plait/plait.hpp"

namespace plait::python {

// In the order of plait_variant.
using VariantFields = std::array<double, 10>;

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
          fields[6],
          whole(7),
          whole(8),
          fields[9]};
}

inline VariantFields variant_named(const char* name) {
  const Variant variant(name);
  return {static_cast<double>(variant.comb),
          static_cast<double>(variant.head),
          static_cast<double>(variant.iterations),
          variant.eps,
          variant.rms_eps,
          variant.post_gain,
          variant.post_eps,
          static_cast<double>(variant.pre_omits_eps),
          static_cast<double>(variant.rms_eps_is_outside),
          variant.comb_limit};
}

}  // namespace plait::python
