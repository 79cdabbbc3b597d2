// Copies a row, gathering, scattering or converting it on the way.
#pragma once

#include <cstring>

#include "cpu/jobs.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

template <class From, class To>
PLAIT_INLINE void convert(const From* from, To* to, int64_t count) {
  for_each_pair({0, count}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    access.write(to + column, access.read(from + column));
  });
}

// memcpy turns to `rep movsb`, which on Zen 3 is five times slower at some alignments.
inline void copy_bytes(const std::byte* from, std::byte* to, int64_t count) {
  int64_t done = 0;
  for (; done + 128 <= count; done += 128) {
    Vec line[128 / sizeof(Vec)];
    PLAIT_UNROLL
    for (size_t k = 0; k < 128 / sizeof(Vec); ++k)
      std::memcpy(line + k, from + k * sizeof(Vec), sizeof(Vec));
    PLAIT_UNROLL
    for (size_t k = 0; k < 128 / sizeof(Vec); ++k)
      std::memcpy(to + k * sizeof(Vec), line + k, sizeof(Vec));
    advance(from, 128);
    advance(to, 128);
  }
  std::memcpy(to, from, count - done);
}

template <class From, class To>
void copy_typed_row(Strided from, Strided to, int64_t count) {
  const bool is_adjacent = from.stride == 1 && to.stride == 1;
  if (is_adjacent && std::is_same_v<From, To>) {
    copy_bytes(from.data, to.data, count * int64_t{sizeof(To)});
  } else if (is_adjacent && reinterpret_cast<uintptr_t>(from.data) % sizeof(From) == 0 &&
             reinterpret_cast<uintptr_t>(to.data) % sizeof(To) == 0) {
    if constexpr (!std::is_same_v<From, To>) {
      convert(reinterpret_cast<const From*>(from.data), reinterpret_cast<To*>(to.data), count);
    }
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      From value;
      std::memcpy(&value, from.data + i * from.stride * int64_t{sizeof(From)}, sizeof value);
      To result;
      if constexpr (std::is_same_v<From, To>) {
        result = value;
      } else {
        result = core::from_float<To>(core::to_float(value));
      }
      std::memcpy(to.data + i * to.stride * int64_t{sizeof(To)}, &result, sizeof result);
    }
  }
}

// Codes, which take a byte each, are only moved.
inline void copy_row(Strided from, Strided to, int64_t count) {
  if (!core::is_storage_type(from.dtype)) return copy_typed_row<uint8_t, uint8_t>(from, to, count);
  core::with_type(from.dtype, [&]<class From>() {
    core::with_type(to.dtype, [&]<class To>() { copy_typed_row<From, To>(from, to, count); });
  });
}

}  // namespace plait::cpu::PLAIT_ISA
