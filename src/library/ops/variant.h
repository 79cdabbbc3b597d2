// The named variants, and the checks on one that a user filled in.
#pragma once

#include "core/calls.h"

namespace plait::ops {

// Null means deepseek_v4.
core::Variant variant_of(const plait_variant* variant);

// Zero, or a positive number whose reciprocal is finite in fp32.
float epsilon_of(const char* name, double value);

}  // namespace plait::ops
