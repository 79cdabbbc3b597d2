// Lets one kernel serve every stream count, and be unrolled for the four that real models use.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// Calls body(n), where n is a compile-time constant if it is 4 and a plain integer otherwise.
template <class Body>
PLAIT_INLINE void with_streams(int64_t streams, const Body& body) {
  if (streams == 4) {
    body(std::integral_constant<int64_t, 4>{});
  } else {
    body(streams);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
