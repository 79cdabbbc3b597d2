// Watches the size of a unit's operands, where the unit has the common bits only within a range.
#pragma once

#include "cpu/simd/narrow_floats.h"

namespace plait::cpu::PLAIT_ISA {

// The range of the exponents of some bf16 values, leaving out zeros.
class Exponents {
 public:
  PLAIT_INLINE void see(Vec pairs) {
    const Halves size = std::bit_cast<Halves>(pairs) << 1;
    const Halves below = size - 1;  // zero becomes the largest
    least_ = below < least_ ? below : least_;
    most_ = size > most_ ? size : most_;
  }

  [[nodiscard]] PLAIT_INLINE bool are_within(int least, int most) const {
    const auto outside = (least_ < static_cast<uint16_t>(((least + 127) << 8) - 1)) |
                         (most_ > static_cast<uint16_t>(((most + 127) << 8) + 255));
    return !is_any(outside);
  }

 private:
  Halves least_ = Halves{} + UINT16_MAX;
  Halves most_ = {};
};

}  // namespace plait::cpu::PLAIT_ISA
