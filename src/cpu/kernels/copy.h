// Copies a row, gathering, scattering or widening it on the way.
#pragma once

#include <cstring>

#include "cpu/jobs.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

template <class T>
PLAIT_INLINE void widen(const T* from, float* to, int64_t count) {
  for_each_pair({0, count}, [=](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
    access.write(to + column, access.read(from + column));
  });
}

inline void copy_row(Strided from, Strided to, int64_t count) {
  core::with_type(from.dtype, [&]<class T>() {
    const int64_t from_size = sizeof(T);
    const int64_t to_size = core::size_of(to.dtype);
    const bool adjacent = from.stride == 1 && to.stride == 1;
    if (adjacent && from.dtype == to.dtype) {
      std::memcpy(to.data, from.data, count * from_size);
    } else if (adjacent && reinterpret_cast<uintptr_t>(from.data) % sizeof(T) == 0) {
      widen(reinterpret_cast<const T*>(from.data), reinterpret_cast<float*>(to.data), count);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        T value;
        std::memcpy(&value, from.data + i * from.stride * from_size, sizeof value);
        std::byte* const target = to.data + i * to.stride * to_size;
        if (from.dtype == to.dtype) {
          std::memcpy(target, &value, sizeof value);
        } else {
          *reinterpret_cast<float*>(target) = core::to_float(value);
        }
      }
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
