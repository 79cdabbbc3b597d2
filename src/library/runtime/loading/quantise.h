// Narrows weights to FP8 or MXFP4. Each run of 32 values gets a scale of its own, a power of two,
// so the result does not depend on how a matrix is shared among ranks.
#pragma once

#include <span>

#include "core/calls.h"

namespace plait::runtime {

// Writes one row's codes, and an e8m0 scale for each of its runs. A run with a value that is not
// finite gets a scale of NaN.
void quantise_row(std::span<const float> values, core::WeightFormat format, std::byte* codes,
                  std::byte* scales);

}  // namespace plait::runtime
