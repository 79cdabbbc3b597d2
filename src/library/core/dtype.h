// The storage types: their table, the dispatch from a plait_dtype to a C++ type, and conversions of
// one value at a time.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "plait/plait.h"

namespace plait::core {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Kernels built for every instruction set include this file. Forced inlining leaves the linker no
// copy with wide instructions that it could hand to the portable path.
#ifdef __CUDACC__
#define PLAIT_INLINE __host__ __device__ __forceinline__
#elif defined(PLAIT_SANITIZE)  // for tests alone, and several times quicker to compile
#define PLAIT_INLINE inline
#else
#define PLAIT_INLINE [[gnu::always_inline]] inline
#endif

struct TypeInfo {
  plait_dtype dtype;
  const char* name;       // in messages, flags and the tuning file
  const char* full_name;  // NumPy's and torch's
  uint8_t dlpack_code;
  int32_t torch_code = 0;  // in torch's stable C interface
  int significand_bits = 0;
  int least_exponent = 0;  // of a normal value
};

// In the order of plait_dtype. The bindings, the Python package and the tools all read this.
inline constexpr std::array<TypeInfo, 10> kAllTypes = {{
    {PLAIT_FP32, "fp32", "float32", 2, 6, 24, -126},
    {PLAIT_FP16, "fp16", "float16", 2, 5, 11, -14},
    {PLAIT_BF16, "bf16", "bfloat16", 4, 15, 8, -126},
    {PLAIT_FP8_E4M3, "e4m3", "float8_e4m3fn", 10},
    {PLAIT_E8M0, "e8m0", "float8_e8m0fnu", 14},
    {PLAIT_UINT8, "uint8", "uint8", 1},
    {PLAIT_INT8, "int8", "int8", 0},
    {PLAIT_INT32, "int32", "int32", 0},
    {PLAIT_INT64, "int64", "int64", 0},
    {PLAIT_BOOL, "bool", "bool", 6},
}};
// The storage types, which the kernels compute on. The rest are codes, indices and masks.
inline constexpr std::array kTypes = {kAllTypes[0], kAllTypes[1], kAllTypes[2]};

PLAIT_INLINE constexpr bool is_storage_type(plait_dtype dtype) {
  return dtype >= PLAIT_FP32 && dtype <= PLAIT_BF16;
}

PLAIT_INLINE constexpr size_t index_of(plait_dtype dtype) { return dtype - PLAIT_FP32; }

// Null for any other number.
constexpr const TypeInfo* find_type(plait_dtype dtype) {
  return dtype >= PLAIT_FP32 && index_of(dtype) < kAllTypes.size() ? &kAllTypes[index_of(dtype)]
                                                                   : nullptr;
}

constexpr const char* name_of(plait_dtype dtype) { return kAllTypes.at(index_of(dtype)).name; }

// Calls `body.operator()<T>()` with the C++ type T of a storage type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `body` may be the host's or the device's
#endif
template <class Body>
PLAIT_INLINE constexpr void with_type(plait_dtype dtype, const Body& body) {
  switch (dtype) {
    case PLAIT_FP32:
      return body.template operator()<float>();
    case PLAIT_FP16:
      return body.template operator()<Half>();
    case PLAIT_NO_DTYPE:  // that of an absent operand, which has no elements
    case PLAIT_BF16:
      return body.template operator()<BFloat16>();
    default:
      __builtin_unreachable();
  }
}

PLAIT_INLINE constexpr int64_t size_of(plait_dtype dtype) {
  if (dtype == PLAIT_FP32 || dtype == PLAIT_INT32) return 4;
  return dtype <= PLAIT_BF16 ? 2 : dtype == PLAIT_INT64 ? 8 : 1;
}

PLAIT_INLINE float to_float(float value) { return value; }

PLAIT_INLINE float to_float(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

PLAIT_INLINE float to_float(Half value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000U} << 16;
  const uint32_t magnitude = value.bits & 0x7fffU;
  uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude >= 0x7c00) bits |= 0x7f800000;
  if (magnitude < 0x0400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

// Rounds to nearest, ties to even. A NaN stays a NaN whatever its payload.
template <class T>
PLAIT_INLINE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    const bool is_nan = magnitude > 0x7f800000;
    uint32_t rounded = 0;
    if constexpr (std::is_same_v<T, BFloat16>) {
      rounded = is_nan ? 0x7fc0 : (magnitude + 0x7fff + ((magnitude >> 16) & 1)) >> 16;
    } else if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) {
      rounded = is_nan ? 0x7e00 : 0x7c00;
    } else if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
      // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the adder rounds for us.
      rounded = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
    } else {
      rounded = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    }
    return T{static_cast<uint16_t>(((bits >> 16) & 0x8000) | rounded)};
  }
}

}  // namespace plait::core
