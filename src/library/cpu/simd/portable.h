// The vector layer for any CPU, in the compiler's generic vectors. simd.h describes the contract.
#pragma once

#include <cstring>

#include "core/dtype.h"

namespace plait::cpu::PLAIT_ISA {

using Vec = float __attribute__((vector_size(16)));
struct Pair {
  Vec low, high;
};

inline constexpr int kTileTokens = 3;
inline constexpr int kTileRows = 3;

PLAIT_INLINE Vec splat(float value) { return Vec{value, value, value, value}; }
PLAIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
PLAIT_INLINE void accumulate(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
PLAIT_INLINE Vec add_neighbours(Vec a, Vec b) {
  return Vec{a[0], a[2], b[0], b[2]} + Vec{a[1], a[3], b[1], b[3]};
}

template <class T>
PLAIT_INLINE Vec load(const T* from) {
  T values[4];
  std::memcpy(values, from, sizeof values);
  using core::to_float;
  return Vec{to_float(values[0]), to_float(values[1]), to_float(values[2]), to_float(values[3])};
}

template <bool kBypassCache, class T>
PLAIT_INLINE void store(T* to, Pair pair) {
  float values[8];
  std::memcpy(values, &pair, sizeof values);
  T rounded[8];
  for (int i = 0; i < 8; ++i) rounded[i] = core::from_float<T>(values[i]);
  std::memcpy(to, rounded, sizeof rounded);
}

// fp16 takes dozens of instructions here, which inlined would outweigh the kernels themselves.
[[gnu::noinline]] inline Vec load(const core::Half* from) { return load<core::Half>(from); }

template <bool kBypassCache>
[[gnu::noinline]] void store(core::Half* to, Pair pair) {
  store<false, core::Half>(to, pair);
}

template <class T>
PLAIT_INLINE Pair widen_even_odd(Vec bits, T /*type*/) {
  T values[8];
  std::memcpy(values, &bits, sizeof values);
  const Vec front = load(values);
  const Vec back = load(values + 4);
  return {Vec{front[0], front[2], back[0], back[2]}, Vec{front[1], front[3], back[1], back[3]}};
}

PLAIT_INLINE Pair interleave(Vec a, Vec b) {
  return {Vec{a[0], b[0], a[1], b[1]}, Vec{a[2], b[2], a[3], b[3]}};
}

using Bytes = uint8_t __attribute__((vector_size(16)));

[[gnu::noinline]] inline Bytes look_up(Bytes table, Bytes indices) {
  Bytes found;
  for (int k = 0; k < 16; ++k) found[k] = indices[k] < 0x80 ? table[indices[k] % 16] : 0;
  return found;
}

[[gnu::noinline]] inline Pair zip_bytes(Bytes a, Bytes b) {
  uint8_t bytes[32];
  for (int k = 0; k < 32; ++k) bytes[k] = k % 2 == 0 ? a[k / 2] : b[k / 2];
  Pair pair;
  std::memcpy(&pair, bytes, sizeof pair);
  return pair;
}

PLAIT_INLINE void finish_bypassing() {}

}  // namespace plait::cpu::PLAIT_ISA
