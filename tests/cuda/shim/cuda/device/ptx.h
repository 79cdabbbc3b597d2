// Takes the place of src/cuda/device/ptx.h: the same instructions, as the PTX ISA manual defines
// them.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <thread>

#include "core/dtype.h"

#define PLAIT_DEVICE inline
#define PLAIT_UNROLL
#define PLAIT_NO_UNROLL
#define PLAIT_HAS_HOPPER_INSTRUCTIONS 1

namespace plait::cuda {

inline std::byte* shared_memory() { return shim::shared_memory; }

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const std::byte*>(pointer) - shared_memory());
}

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

// The manual leaves the rounding open. Hopper aligns the sum and 16 products to the largest of
// them, truncates each to two bits more than a float has, adds them, and truncates again.
inline float add_products(float sum, const std::array<double, 16>& products) {
  double largest = std::abs(sum);
  double total = sum;
  for (const double product : products) {
    largest = std::max(largest, std::abs(product));
    total += product;
  }
  if (!std::isfinite(total) || largest == 0) return static_cast<float>(total);
  const double unit = std::bit_cast<double>(std::bit_cast<uint64_t>(largest) >> 52 << 52) * 0x1p-25;
  const double inverse = 1 / unit;
  auto units = static_cast<int32_t>(sum * inverse);
  for (const double product : products) units += static_cast<int32_t>(product * inverse);
  const double exact = units * unit;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(exact) >> 29 << 29));
}

template <class T>
void mma(T /*type*/, float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const auto* const lanes = shim::exchange(std::array{a[0], a[1], a[2], a[3], b[0], b[1]});
  for (int entry = 0; entry < 4; ++entry) {
    const int row = shim::lane() / 4 + entry / 2 * 8;
    const int column = shim::lane() % 4 * 2 + entry % 2;
    std::array<double, 16> products{};
    for (int k = 0; k < 16; ++k) {
      const uint32_t left = lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      const uint32_t right = lanes[column * 4 + k % 8 / 2][4 + k / 8];
      products[k] = double{half_of<T>(left, k % 2)} * half_of<T>(right, k % 2);
    }
    c[entry] = add_products(c[entry], products);
  }
}

inline void require_aligned(const void* pointer, uintptr_t alignment) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignment != 0) shim::fault("a misaligned address");
}

template <bool kTransposed>
void load_matrices(uint32_t (&words)[4], const void* row) {
  require_aligned(row, 16);
  const auto* const rows = shim::exchange(*static_cast<const std::array<uint16_t, 8>*>(row));
  const int g = shim::lane() / 4;
  const int pair = shim::lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto* const matrix = rows + 8 * i;
    words[i] = kTransposed ? uint32_t{matrix[pair + 1][g]} << 16 | matrix[pair][g]
                           : uint32_t{matrix[g][pair + 1]} << 16 | matrix[g][pair];
  }
}

inline void prefetch_to_l2(const void* line) {
  static_cast<void>(*static_cast<const volatile char*>(line));
}

inline void load_relaxed_if(bool is_wanted, const uint64_t* from, uint64_t& value) {
  if (!is_wanted) return;
  shim::yield();
  value = *from;
}

inline void store_relaxed(uint64_t* to, uint64_t value) { *to = value; }

// A peer is another thread of this process, which may need this core.
inline uint64_t load_acquire_from_peer(const uint64_t* from) {
  shim::yield();
  std::this_thread::yield();
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

inline void store_release_to_peer(uint64_t* to, uint64_t value) {
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

inline void fence_for_peers() {}

inline int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline int64_t cycles_now() { return 2 * nanoseconds_now(); }

inline void copy_async(void* to, const void* from, int bytes) {
  require_aligned(to, 16);
  require_aligned(from, 16);
  if (bytes == 0) from = to;  // it may point anywhere
  std::memset(to, 0xff, 16);  // from here on, the old values cannot be relied on
  shim::defer([=] { std::memcpy(std::memset(to, 0, 16), from, bytes); });
}

inline void commit_copies() { shim::commit(); }

template <int kPending>
void await_copies() {
  shim::complete(kPending);
}

struct BarrierState {
  uint8_t count, missing, parity;
  int32_t missing_bytes;
};

inline void init_barrier(uint64_t* barrier, int count) {
  *barrier = 0;
  auto& state = *reinterpret_cast<BarrierState*>(barrier);
  state.count = state.missing = count;
}

inline void update_barrier(uint64_t* barrier, int arrivals, int bytes) {
  auto& state = *reinterpret_cast<BarrierState*>(barrier);
  state.missing -= arrivals;
  state.missing_bytes += bytes;
  if (state.missing != 0 || state.missing_bytes != 0) return;
  state.missing = state.count;
  state.parity ^= 1;
}

inline void arrive(uint64_t* barrier) { update_barrier(barrier, 1, 0); }
inline void arrive_expecting(uint64_t* barrier, int bytes) { update_barrier(barrier, 1, bytes); }

inline void await_barrier(uint64_t* barrier, uint32_t parity) {
  while (reinterpret_cast<BarrierState*>(barrier)->parity == parity) shim::yield();
}

// Within each 1024 bytes, the 128-byte row's number is folded into the 16-byte column's.
inline std::byte* swizzled(uint32_t address) {
  return shared_memory() + (address ^ (address >> 7 & 7) << 4);
}

inline void copy_box(void* to, const CUtensorMap* map, int inner, int outer, uint64_t* barrier) {
  require_aligned(to, 1024);
  for (uint32_t k = 0; k < map->box_rows * 64; ++k) {
    const uint64_t column = inner + k % 64;
    const uint64_t row = outer + k / 64;
    uint16_t value = 0;
    if (column < map->inner && row < map->outer) {
      std::memcpy(&value, map->data + row * map->stride_bytes + 2 * column, 2);
    }
    std::memcpy(swizzled(shared_address(to) + 2 * k), &value, 2);
  }
  update_barrier(barrier, 0, -static_cast<int>(map->box_rows) * 128);
}

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

template <int kTiles>
void begin_wgmma(float (& /*sums*/)[kTiles][4]) {}

inline void commit_wgmma() { shim::commit(); }

template <int kPending, int kTiles>
void await_wgmma(float (& /*sums*/)[kTiles][4]) {
  shim::complete(kPending);
  __syncwarp();
}

// Sixteen of K of one line of the matrix that a descriptor gives, with the 128-byte swizzle.
template <class T, bool kTransposed>
std::array<float, 16> described_line(uint64_t descriptor, int line) {
  const auto field = [&](int shift) { return static_cast<int>(descriptor >> shift & 0x3fff) * 16; };
  std::array<float, 16> values{};
  for (int k = 0; k < 16; ++k) {
    const int offset = kTransposed
                           ? line / 64 * field(16) + k / 8 * field(32) + k % 8 * 128 + line % 64 * 2
                           : line / 8 * field(32) + line % 8 * 128 + k * 2;
    values[k] = core::to_float(*reinterpret_cast<const T*>(swizzled(field(0) + offset)));
  }
  return values;
}

template <bool kATransposed, bool kBTransposed, class T, int kTiles>
void wgmma(T /*type*/, float (&c)[kTiles][4], uint64_t a, uint64_t b, bool adds) {
  const int row = static_cast<int>(threadIdx.x) / 32 % 4 * 16 + shim::lane() / 4;
  const int pair = shim::lane() % 4 * 2;
  shim::defer([=, &c] {
    const std::array rows = {described_line<T, kATransposed>(a, row),
                             described_line<T, kATransposed>(a, row + 8)};
    for (int j = 0; j < 2 * kTiles; ++j) {
      const auto column = described_line<T, kBTransposed>(b, j / 2 * 8 + pair + j % 2);
      for (int i = 0; i < 2; ++i) {
        std::array<double, 16> products{};
        for (int k = 0; k < 16; ++k) products[k] = double{rows[i][k]} * column[k];
        float& sum = c[j / 2][2 * i + j % 2];
        sum = add_products(adds ? sum : 0, products);
      }
    }
  });
}

inline void let_next_kernel_start() {}
inline void await_earlier_kernels() {}

}  // namespace plait::cuda
