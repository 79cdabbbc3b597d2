// AMX, as the products use it: registers 0 to 3 are 32 by 32 sums, 4 and 5 are a's, 6 and 7 are
// b's. Written as assembly, because GCC 12's intrinsics do not tell the compiler what memory they
// touch.
//
// One product takes 32 steps of K. It sums the even ones and the odd ones, each from zero by fp32
// multiply-adds, and adds the sum of the two to the tile. Subnormal values count as zero.
#pragma once

#include "cpu/simd/avx512.h"

namespace plait::cpu::PLAIT_ISA {

// Holds the tile registers for this thread. With fewer than 16 columns there is one tile of b.
class TileRegisters {
 public:
  explicit TileRegisters(int64_t columns = 16) {
    const auto b = static_cast<uint16_t>(4 * (columns < 16 ? columns : 16));
    struct alignas(64) Configuration {
      uint8_t palette, first_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } const configuration = {
        1, 0, {}, {b, b, b, b, 64, 64, b, b}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  ~TileRegisters() { _tile_release(); }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
};

PLAIT_INLINE void zero_tile_sums() {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}

// Strides are in bytes. A tile that is streamed does not displace much of the first-level cache.
template <int kTile, bool kIsStreamed = false>
PLAIT_INLINE void load_tile(const void* from, int64_t offset, int64_t stride) {
  const char* const first = static_cast<const char*>(from) + offset;
  if constexpr (kIsStreamed) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
                 :
                 : "r"(first), "r"(stride), "i"(kTile)
                 : "memory");
  } else {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(kTile) : "memory");
  }
}

template <int kTile>
PLAIT_INLINE void store_tile(void* to, int64_t offset, int64_t stride) {
  char* const first = static_cast<char*>(to) + offset;
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(first), "r"(stride), "i"(kTile) : "memory");
}

// Sixteen words of 16 or 32 rows of a, by those of 16 or 32 columns of b. `between` is vector work
// to do while the first 16 rows are multiplied.
template <bool kStreamsB>
PLAIT_INLINE void add_tile_products(const void* a, int64_t a_stride, const void* b,
                                    int64_t b_stride, bool is_tall, bool is_wide,
                                    const auto& between) {
  load_tile<4>(a, 0, a_stride);
  load_tile<6, kStreamsB>(b, 0, b_stride);
  asm volatile("tdpbf16ps %tmm6, %tmm4, %tmm0");
  if (is_wide) {
    load_tile<7, kStreamsB>(b, sizeof(Vec), b_stride);
    asm volatile("tdpbf16ps %tmm7, %tmm4, %tmm1");
  }
  between();
  if (is_tall) {
    load_tile<5>(a, 16 * a_stride, a_stride);
    asm volatile("tdpbf16ps %tmm6, %tmm5, %tmm2");
    if (is_wide) asm volatile("tdpbf16ps %tmm7, %tmm5, %tmm3");
  }
}

// `sums` has 32 rows. The right-hand tiles are touched only if `is_wide`.
PLAIT_INLINE void load_tile_sums(const void* sums, int64_t stride, bool is_wide) {
  load_tile<0>(sums, 0, stride);
  if (is_wide) load_tile<1>(sums, sizeof(Vec), stride);
  load_tile<2>(sums, 16 * stride, stride);
  if (is_wide) load_tile<3>(sums, 16 * stride + sizeof(Vec), stride);
}

PLAIT_INLINE void store_tile_sums(void* sums, int64_t stride, bool is_wide) {
  store_tile<0>(sums, 0, stride);
  if (is_wide) store_tile<1>(sums, sizeof(Vec), stride);
  store_tile<2>(sums, 16 * stride, stride);
  if (is_wide) store_tile<3>(sums, 16 * stride + sizeof(Vec), stride);
}

}  // namespace plait::cpu::PLAIT_ISA
