// Takes the place of src/cuda/device/ptx.h: the same instructions, as the PTX ISA manual defines them.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cmath>
#include <cstdint>

#include "core/dtype.h"

#define PLAIT_DEVICE inline
#define PLAIT_UNROLL

namespace plait::cuda {

inline std::byte* shared_memory() { return shim::shared_memory; }

inline float approximate_reciprocal(float value) {
  const auto flush = [](float x) { return std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; };
  return flush(1 / flush(value));
}

template <class T>
uint32_t round_pair(T /*type*/, float low, float high) {
  return uint32_t{core::from_float<T>(high).bits} << 16 | core::from_float<T>(low).bits;
}

inline float widen_half(uint16_t bits) { return core::to_float(core::Half{bits}); }

template <class T>
float half_of(uint32_t word, int index) {
  return core::to_float(T{static_cast<uint16_t>(word >> 16 * index)});
}

// The manual leaves the rounding open. Hardware adds the 16 products at once and truncates.
inline float add_products(float sum, double products) {
  const double exact = sum + products;
  const auto nearest = static_cast<float>(exact);
  return std::abs(nearest) > std::abs(exact) && std::isfinite(nearest)
             ? std::nextafter(nearest, 0.0F)
             : nearest;
}

template <class T>
void mma(T /*type*/, float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const auto* const lanes = shim::exchange(std::array{a[0], a[1], a[2], a[3], b[0], b[1]});
  for (int entry = 0; entry < 4; ++entry) {
    const int row = shim::lane() / 4 + entry / 2 * 8;
    const int column = shim::lane() % 4 * 2 + entry % 2;
    double products = 0;
    for (int k = 0; k < 16; ++k) {
      const uint32_t left = lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      const uint32_t right = lanes[column * 4 + k % 8 / 2][4 + k / 8];
      products += double{half_of<T>(left, k % 2)} * half_of<T>(right, k % 2);
    }
    c[entry] = add_products(c[entry], products);
  }
}

inline void prefetch_to_l2(const void* line) {
  static_cast<void>(*static_cast<const volatile char*>(line));
}

inline uint64_t load_relaxed(const uint64_t* from) {
  shim::yield();
  return *from;
}

inline void store_relaxed(uint64_t* to, uint64_t value) { *to = value; }

inline void let_next_kernel_start() {}
inline void await_earlier_kernels() {}

}  // namespace plait::cuda
