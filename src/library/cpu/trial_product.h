// A small product that a unit of the CPU must get right, to the bit, before it is used.
//
// AMX's order of sums is known only from Intel's manual. A CPU or a hypervisor that did otherwise
// would break the promise of the same bits in silence.
#pragma once

#include "cpu/product_job.h"

namespace plait::cpu {

bool has_the_same_bits(const BFloat16Product& unit, const ProductKernels& reference);

}  // namespace plait::cpu
