// AMX, as the matmul uses it: registers 0 to 3 are 32 by 32 sums, 4 and 5 are a's, 6 and 7 are b's.
// Written as assembly, because GCC 12's intrinsics do not tell the compiler what memory they touch.
#pragma once

#include "cpu/simd/avx512.h"

namespace plait::cpu::PLAIT_ISA {

PLAIT_INLINE void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Configuration kFull = {
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(kFull));
}

PLAIT_INLINE void zero_tile_sums() {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}

// Sixteen words of 16 or 32 rows, by those of 16 or 32 columns of a panel. The panel is read once
// for each band of rows, so it is hinted to pass through the first-level cache.
PLAIT_INLINE void add_tile_products(const float* a, int64_t a_stride, const float* b, bool is_tall,
                                    bool is_wide) {
  const int64_t a_bytes = a_stride * 4;
  const int64_t b_bytes = sizeof(Pair);
  asm volatile(
      "tileloadd (%0,%1), %%tmm4; tileloaddt1 (%2,%3), %%tmm6; tdpbf16ps %%tmm6, %%tmm4, %%tmm0"
      :
      : "r"(a), "r"(a_bytes), "r"(b), "r"(b_bytes)
      : "memory");
  if (is_wide) {
    asm volatile("tileloaddt1 64(%0,%1), %%tmm7; tdpbf16ps %%tmm7, %%tmm4, %%tmm1"
                 :
                 : "r"(b), "r"(b_bytes)
                 : "memory");
  }
  if (is_tall) {
    asm volatile("tileloadd (%0,%1), %%tmm5; tdpbf16ps %%tmm6, %%tmm5, %%tmm2"
                 :
                 : "r"(a + 16 * a_stride), "r"(a_bytes)
                 : "memory");
    if (is_wide) asm volatile("tdpbf16ps %tmm7, %tmm5, %tmm3");
  }
}

PLAIT_INLINE void store_tile_sums(float (&sums)[32][32]) {
  asm volatile(
      "tilestored %%tmm0, (%1,%2); tilestored %%tmm1, 64(%1,%2);"
      "tilestored %%tmm2, 2048(%1,%2); tilestored %%tmm3, 2112(%1,%2)"
      : "=m"(sums)
      : "r"(sums), "r"(int64_t{sizeof sums[0]}));
}

}  // namespace plait::cpu::PLAIT_ISA
