// The vector layer for AVX-512 with AMX's eight tile registers. They are written as assembly,
// because GCC 12's intrinsics do not tell the compiler what memory they touch.
//
// One product takes 32 steps of K. It sums the even ones and the odd ones, each from zero by fp32
// multiply-adds, and adds the sum of the two to the tile. Subnormal values count as zero.
#pragma once

#include "cpu/simd/avx512.h"

#define PLAIT_HAS_TILES

namespace plait::cpu::PLAIT_ISA {

// Holds the tile registers for this thread. Each has 16 rows of 64 bytes.
class TileRegisters {
 public:
  TileRegisters() {
    struct alignas(64) Configuration {
      uint8_t palette, first_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } const configuration = {
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  ~TileRegisters() { _tile_release(); }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
};

template <int kTile>
PLAIT_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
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

template <int kSums, int kA, int kB>
PLAIT_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace plait::cpu::PLAIT_ISA
