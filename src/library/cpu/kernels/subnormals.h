// Subnormal values are kept on every level, but the bf16 dot product counts them as zero. So its
// kernels watch their operands, and leave any work in which one could arise to fp32 kernels.
#pragma once

#include "cpu/simd/narrow_floats.h"

namespace plait::cpu::PLAIT_ISA {

// No subnormal arises if every product is a multiple of the least normal value, 2^-126. A bf16 has
// seven bits after its point, so that holds if the factors' exponents add up to at least this.
inline constexpr int kLeastProductExponent = -126 + 2 * 7;

// Of the bf16 values that are not zero.
class SmallestMagnitude {
 public:
  PLAIT_INLINE void see(Vec pairs) {
    const Halves below = (std::bit_cast<Halves>(pairs) << 1) - 1;  // zero becomes the largest
    below_ = below < below_ ? below : below_;
  }

  // Subnormal values give -127.
  [[nodiscard]] int exponent() const {
    uint16_t least = UINT16_MAX;
    for (size_t k = 0; k < sizeof(Halves) / 2; ++k) least = below_[k] < least ? below_[k] : least;
    return ((least + 1) >> 8) - 127;
  }

  [[nodiscard]] bool is_at_least(int least) const { return exponent() >= least; }

  [[nodiscard]] bool is_safe_with(const SmallestMagnitude& other) const {
    const int own = exponent();
    const int others = other.exponent();
    return own >= -126 && others >= -126 && own + others >= kLeastProductExponent;
  }

 private:
  Halves below_ = Halves{} + UINT16_MAX;
};

}  // namespace plait::cpu::PLAIT_ISA
