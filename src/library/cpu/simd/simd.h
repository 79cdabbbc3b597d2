// The vector layer that the kernels are written over. Each instruction set supplies:
//
//   Vec, Pair                 fp32 lanes with the usual operators, and two of those side by side
//   kTileTokens, kTileRows    the projection's register tile
//   splat, fma                the compiler never fuses a multiply and an add by itself
//   accumulate(sum, a, b)     an fma into the register of `sum`. Left a choice of forms, x86
//                             compilers shuffle a full tile around until it spills
//   add_neighbours(a, b)      a0+a1, a2+a3, ..., b0+b1, b2+b3, ...
//   load(T*)                  one Vec from any storage type, at any address
//   store<bypass>(T*, Pair)   rounds to nearest even; to bypass the cache it must be aligned
//   finish_bypassing()        orders such stores before later ones
//   widen_even_odd(bits, T)   a vector of 16-bit values, as its even and its odd elements
//   interleave(a, b)          a0, b0, a1, b1, ...
//   Bytes                     a Vec's bytes, with the usual operators
//   look_up(table, indices)   within each 16 bytes, by an index's low four bits. An index whose
//                             top bit is set gives 0
//   zip_bytes(a, b)           within each 16 bytes: a0, b0, ... a7, b7, and then a8, b8, ...
//
// Optionally:
//
//   PLAIT_HAS_EVEN_ODD        load_even_odd and store_even_odd, which hold a run of bf16 as its
//                             even and its odd elements, and so need no shuffles
//   PLAIT_HAS_TRANSPOSE       a faster for_each_transposed, in place of interleave
//   PLAIT_HAS_MASKS           load_bytes and store_bytes, which touch a vector's first bytes, in
//                             elements of 2 or 4. A count may lie beyond either end of the vector
//   PLAIT_HAS_WIDE_TABLES     look_up of 16-bit values, by an index's low five bits, and of floats,
//                             by its low four
//   PLAIT_HAS_BYTE_TABLES     look_up of bytes in two vectors, by an index's low seven bits
//   PLAIT_HAS_PAIRS           as_pairs, store_one, accumulate_pairs and is_any(comparison), for
//                             bf16 dot products
//   PLAIT_HAS_SIGNED_BYTES    is_any, and widen_signed_bytes<shift>: the low and the high byte of
//                             each 16 bits, shifted left, with any bits below them
//   PLAIT_HAS_TILES           the functions of amx.h
//
// The build defines PLAIT_ISA, a namespace for each level, and PLAIT_ISA_HEADER.
#pragma once

#include <cstring>
#include <type_traits>

#ifdef PLAIT_SANITIZE
#define PLAIT_UNROLL
#define PLAIT_INLINE_LAMBDA
#else
#define PLAIT_UNROLL _Pragma("GCC unroll 32")
#define PLAIT_INLINE_LAMBDA __attribute__((always_inline))
#endif

#include PLAIT_ISA_HEADER
#include "core/range.h"

namespace plait::cpu::PLAIT_ISA {

using core::Range;

inline constexpr int64_t kLanes = sizeof(Vec) / sizeof(float);
inline constexpr int64_t kPairLanes = 2 * kLanes;

PLAIT_INLINE Pair operator*(Vec weight, Pair pair) {
  return {weight * pair.low, weight * pair.high};
}
PLAIT_INLINE Pair operator+(Pair a, Pair b) { return {a.low + b.low, a.high + b.high}; }
PLAIT_INLINE Pair operator*(Pair a, Pair b) { return {a.low * b.low, a.high * b.high}; }
PLAIT_INLINE Pair fma(Vec weight, Pair pair, Pair sum) {
  return {fma(weight, pair.low, sum.low), fma(weight, pair.high, sum.high)};
}
PLAIT_INLINE Pair fma(Pair a, Pair b, Pair sum) {
  return {fma(a.low, b.low, sum.low), fma(a.high, b.high, sum.high)};
}

// A loop body reaches memory through one of the kinds of access below, so that it is written
// once and a row's ragged ends see the same arithmetic as its middle.
template <bool kBypassCache = false>
struct FullAccess {
  template <class T>
  PLAIT_INLINE Pair read(const T* from) const {
    return {load(from), load(from + kLanes)};
  }
  template <class T>
  PLAIT_INLINE void write(T* to, Pair pair) const {
    store<kBypassCache>(to, pair);
  }
};

// For loops in which each column stands alone, so that the order of the lanes does not matter as
// long as every operand has the same one.
template <bool kBypassCache, class... Operands>
struct AnyOrder : FullAccess<kBypassCache> {};

#ifdef PLAIT_HAS_EVEN_ODD
template <bool kBypassCache, class... Operands>
  requires(std::is_same_v<Operands, core::BFloat16> && ...)
struct AnyOrder<kBypassCache, Operands...> {
  PLAIT_INLINE Pair read(const core::BFloat16* from) const { return load_even_odd(from); }
  PLAIT_INLINE void write(core::BFloat16* to, Pair pair) const {
    store_even_odd<kBypassCache>(to, pair);
  }
};
#endif

// Touches the first `count` elements alone. The rest read as zero. Sanitizers cannot follow masks.
struct TailAccess {
  int64_t count;

#if defined(PLAIT_HAS_MASKS) && !defined(PLAIT_SANITIZE)
  template <class T>
  PLAIT_INLINE Pair read(const T* from) const {
    Vec padded[2] = {load_bytes<sizeof(T)>(from, count * sizeof(T))};
    if constexpr (sizeof(T) == 4) padded[1] = load_bytes<4>(from + kLanes, (count - kLanes) * 4);
    return FullAccess{}.read(reinterpret_cast<const T*>(padded));
  }
  template <class T>
  PLAIT_INLINE void write(T* to, Pair pair) const {
    Vec padded[2];
    FullAccess{}.write(reinterpret_cast<T*>(padded), pair);
    store_bytes<sizeof(T)>(to, padded[0], count * sizeof(T));
    if (sizeof(T) == 4 && count > kLanes)
      store_bytes<4>(to + kLanes, padded[1], (count - kLanes) * 4);
  }
#else
  template <class T>
  [[gnu::noinline]] Pair read(const T* from) const {
    T padded[kPairLanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return FullAccess{}.read(padded);
  }
  template <class T>
  [[gnu::noinline]] void write(T* to, Pair pair) const {
    T padded[kPairLanes];
    FullAccess{}.write(padded, pair);
    std::memcpy(to, padded, count * sizeof(T));
  }
#endif
};

// The same access with the other kind of stores. A tail always goes through the cache.
PLAIT_INLINE FullAccess<true> past_cache(FullAccess<> /*access*/) { return {}; }
PLAIT_INLINE TailAccess past_cache(TailAccess access) { return access; }
template <bool kBypassCache, class... Operands>
PLAIT_INLINE auto through_cache(AnyOrder<kBypassCache, Operands...> /*access*/) {
  return AnyOrder<false, Operands...>{};
}
PLAIT_INLINE TailAccess through_cache(TailAccess access) { return access; }

// Into the second-level cache, as the first is busy.
PLAIT_INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// Steps a pointer where the compiler cannot see it, which would otherwise work out several rows'
// addresses afresh from one base at every load.
template <class T>
PLAIT_INLINE void advance(T*& pointer, int64_t count) {
  pointer += count;
  asm("" : "+r"(pointer));
}

// Has a value computed here, and not wherever it is next used.
PLAIT_INLINE void keep_in_register([[maybe_unused]] Vec& value) {
#if defined(__AVX2__) && !defined(PLAIT_IS_MODEL)
  asm volatile("" : "+v"(value));
#endif
}

PLAIT_INLINE void store_one(float* to, Vec vector) { std::memcpy(to, &vector, sizeof vector); }

template <class T>
PLAIT_INLINE Vec load_first(const T* from, int64_t count) {
  return TailAccess{count}.read(from).low;
}

#ifndef PLAIT_HAS_TRANSPOSE
inline constexpr int kTransposedWords = kLanes;

// Calls visit(j, column) for the first kTransposedWords columns of 32-bit words, in the kLanes rows
// that row(i) points to. Interleaving the two halves of a list, again and again, transposes it.
template <class Row, class Visit>
PLAIT_INLINE void for_each_transposed(const Row& row, const Visit& visit) {
  Vec rows[kLanes];
  PLAIT_UNROLL
  for (int i = 0; i < kLanes; ++i) std::memcpy(&rows[i], row(i), sizeof(Vec));
  PLAIT_UNROLL
  for (int left = kLanes; left > 1; left /= 2) {
    Pair mixed[kLanes / 2];
    PLAIT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) mixed[i] = interleave(rows[i], rows[i + kLanes / 2]);
    PLAIT_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = i % 2 == 0 ? mixed[i / 2].low : mixed[i / 2].high;
  }
  PLAIT_UNROLL
  for (int j = 0; j < kLanes; ++j) visit(j, rows[j]);
}
#endif

#ifndef PLAIT_HAS_PAIRS
// Named by code that only the levels with bf16 dot products use.
Vec as_pairs(Vec even, Vec odd);
void accumulate_pairs(Vec& sum, Vec a, Vec b);
#endif

// Calls body(column, access) for each pair of vectors in `columns`.
template <class Access = FullAccess<>, class Body>
PLAIT_INLINE void for_each_pair(Range columns, const Body& body) {
  int64_t column = columns.begin;
  for (; column + kPairLanes <= columns.end; column += kPairLanes) body(column, Access{});
  if (column < columns.end) body(column, TailAccess{columns.end - column});
}

// The same for a body that computes each column of `row` from that column of its `Inputs`.
template <class... Inputs, class T, class Body>
PLAIT_INLINE void map_columns(Range columns, const T* row, bool bypass_cache, const Body& body) {
  if (bypass_cache && length(columns) >= 2 * kPairLanes) {
    const auto address = reinterpret_cast<uintptr_t>(row + columns.begin);
    if (const auto head = static_cast<int64_t>(-address / sizeof(T) % kPairLanes)) {
      body(columns.begin, TailAccess{head});
      columns.begin += head;
    }
    for (; length(columns) >= kPairLanes; columns.begin += kPairLanes) {
      body(columns.begin, AnyOrder<true, T, Inputs...>{});
    }
  }
  for_each_pair<AnyOrder<false, T, Inputs...>>(columns, body);
}

}  // namespace plait::cpu::PLAIT_ISA
