// A software model of AVX-512 and AMX, as a vector layer that any CPU can run. The kernels of those
// levels are compiled against it, so that they are tested where the hardware is missing.
//
// The bf16 instructions follow the pseudocode of Intel's manual. Define MODEL_PAIRS for the dot
// product, and MODEL_TILES too for the tile unit.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "core/dtype.h"

#define PLAIT_IS_MODEL
#define PLAIT_HAS_WIDE_TABLES

namespace plait::cpu::PLAIT_ISA {

using Vec = float __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
struct Pair {
  Vec low, high;
};

inline constexpr int kTileTokens = 4;
inline constexpr int kTileRows = 6;

template <class Vector>
Vector make(const auto& element) {
  Vector made;
  for (size_t k = 0; k < sizeof made / sizeof made[0]; ++k) made[k] = element(k);
  return made;
}

inline Vec splat(float value) {
  return make<Vec>([&](size_t) { return value; });
}
inline Vec fma(Vec a, Vec b, Vec c) {
  return make<Vec>([&](size_t k) { return std::fma(a[k], b[k], c[k]); });
}
inline void accumulate(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
inline Vec add_neighbours(Vec a, Vec b) {
  return make<Vec>(
      [&](size_t k) { return k < 8 ? a[2 * k] + a[2 * k + 1] : b[2 * k - 16] + b[2 * k - 15]; });
}

template <class T>
Vec load(const T* from) {
  T values[16];
  std::memcpy(values, from, sizeof values);
  return make<Vec>([&](size_t k) { return core::to_float(values[k]); });
}

template <bool kBypassCache, class T>
void store(T* to, Pair pair) {
  T values[32];
  for (int k = 0; k < 32; ++k)
    values[k] = core::from_float<T>(k < 16 ? pair.low[k] : pair.high[k - 16]);
  std::memcpy(to, values, sizeof values);
}

template <class T>
Pair widen_even_odd(Vec bits, T /*type*/) {
  const auto halves = std::bit_cast<Halves>(bits);
  return {make<Vec>([&](size_t k) { return core::to_float(T{halves[2 * k]}); }),
          make<Vec>([&](size_t k) { return core::to_float(T{halves[2 * k + 1]}); })};
}

inline Pair interleave(Vec a, Vec b) {
  const auto from = [&](size_t first) {
    return std::bit_cast<Vec>(make<Words>(
        [&](size_t k) { return std::bit_cast<Words>(k % 2 == 0 ? a : b)[first + k / 2]; }));
  };
  return {from(0), from(8)};
}

inline Bytes look_up(Bytes table, Bytes indices) {
  return make<Bytes>(
      [&](size_t k) { return indices[k] < 0x80 ? table[k / 16 * 16 + indices[k] % 16] : 0; });
}
inline Vec look_up(Halves table, Halves indices) {
  return std::bit_cast<Vec>(make<Halves>([&](size_t k) { return table[indices[k] % 32]; }));
}
inline Vec look_up(Vec table, Words indices) {
  return make<Vec>([&](size_t k) { return table[indices[k] % 16]; });
}

inline Pair zip_bytes(Bytes a, Bytes b) {
  const auto from = [&](size_t first) {
    return std::bit_cast<Vec>(make<Bytes>(
        [&](size_t k) { return (k % 2 == 0 ? a : b)[k / 16 * 16 + first + k % 16 / 2]; }));
  };
  return {from(0), from(8)};
}

#ifdef MODEL_PAIRS
#define PLAIT_HAS_BYTE_TABLES
#define PLAIT_HAS_PAIRS

inline Bytes look_up(Bytes first, Bytes second, Bytes indices) {
  return make<Bytes>(
      [&](size_t k) { return ((indices[k] & 64) == 0 ? first : second)[indices[k] % 64]; });
}

inline bool is_any(auto comparison) {
  using Words = std::array<uint64_t, sizeof comparison / 8>;
  return std::bit_cast<Words>(comparison) != Words{};
}

inline Vec as_pairs(Vec even, Vec odd) {
  return std::bit_cast<Vec>(std::bit_cast<Words>(even) >> 16 | std::bit_cast<Words>(odd));
}

inline void store_one(core::BFloat16* to, Vec values) {
  for (int k = 0; k < 16; ++k) to[k].bits = std::bit_cast<Words>(values)[k] >> 16;
}

inline Vec flushed(Vec values) {
  return make<Vec>([&](size_t k) {
    return std::abs(values[k]) < FLT_MIN ? std::copysign(0.0F, values[k]) : values[k];
  });
}

inline Vec flushed_fma(Vec a, Vec b, Vec c) {
  return flushed(fma(flushed(a), flushed(b), flushed(c)));
}

// vdpbf16ps.
inline void accumulate_pairs(Vec& sum, Vec a, Vec b) {
  const Pair left = widen_even_odd(a, core::BFloat16{});
  const Pair right = widen_even_odd(b, core::BFloat16{});
  sum = flushed_fma(left.low, right.low, flushed_fma(left.high, right.high, sum));
}

#endif

#ifdef MODEL_TILES
#define PLAIT_HAS_TILES

inline thread_local Vec tile_registers[8][16];
inline thread_local bool are_tiles_configured = false;

// The hardware would fault.
inline Vec* rows_of_tile(int tile) {
  if (!are_tiles_configured) std::abort();
  return tile_registers[tile];
}

struct TileRegisters {
  TileRegisters() { are_tiles_configured = true; }
  ~TileRegisters() { are_tiles_configured = false; }
};

template <int kTile>
void zero_tile() {
  for (int row = 0; row < 16; ++row) rows_of_tile(kTile)[row] = Vec{};
}

template <int kTile, bool kIsStreamed = false>
void load_tile(const void* from, int64_t offset, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(rows_of_tile(kTile) + row, static_cast<const char*>(from) + offset + row * stride,
                64);
}

template <int kTile>
void store_tile(void* to, int64_t offset, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(to) + offset + row * stride, rows_of_tile(kTile) + row, 64);
}

// tdpbf16ps.
template <int kSums, int kA, int kB>
void multiply_tiles() {
  static_assert(kSums != kA && kSums != kB && kA != kB);
  for (int row = 0; row < 16; ++row) {
    const Pair a = widen_even_odd(rows_of_tile(kA)[row], core::BFloat16{});
    Pair sums = {};
    for (int k = 0; k < 16; ++k) {
      const Pair b = widen_even_odd(rows_of_tile(kB)[k], core::BFloat16{});
      sums = {flushed_fma(splat(a.low[k]), b.low, sums.low),
              flushed_fma(splat(a.high[k]), b.high, sums.high)};
    }
    Vec& total = rows_of_tile(kSums)[row];
    total = flushed(flushed(total) + flushed(sums.low + sums.high));
  }
}

#endif

}  // namespace plait::cpu::PLAIT_ISA
