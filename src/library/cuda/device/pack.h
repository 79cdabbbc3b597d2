// The vector layer: runs of adjacent columns as they lie in memory, and as floats.
#pragma once

#include <type_traits>

#include "cuda/device/math.h"
#include "cuda/jobs.h"

namespace plait::cuda {

// Elementwise kernels take 16 bytes a thread, so that a warp's accesses leave no gaps.
template <class T>
inline constexpr int kColumnsOf = 16 / sizeof(T);

template <int kCount = kPack>
struct Floats {
  float at[kCount];
};

template <class T, int kCount = kPack>
struct Pack {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  alignas(kWords >= 4 ? 16 : 8) uint32_t words[kWords];
};

template <int kCount = kPack, class T>
PLAIT_DEVICE Pack<T, kCount> load(const T* from) {
  Pack<T, kCount> pack;
  if constexpr (Pack<T, kCount>::kWords == 2) {
    const auto [first, second] = *reinterpret_cast<const uint2*>(from);
    pack.words[0] = first;
    pack.words[1] = second;
  } else {
    PLAIT_UNROLL
    for (int k = 0; k < pack.kWords; k += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[k / 4];
      pack.words[k] = four.x;
      pack.words[k + 1] = four.y;
      pack.words[k + 2] = four.z;
      pack.words[k + 3] = four.w;
    }
  }
  return pack;
}

template <class T, int kCount>
PLAIT_DEVICE void store(T* to, const Pack<T, kCount>& pack) {
  const uint32_t* const words = pack.words;
  if constexpr (Pack<T, kCount>::kWords == 2) {
    *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
  } else {
    PLAIT_UNROLL
    for (int k = 0; k < Pack<T, kCount>::kWords; k += 4) {
      reinterpret_cast<uint4*>(to)[k / 4] = {words[k], words[k + 1], words[k + 2], words[k + 3]};
    }
  }
}

template <class T, int kCount>
PLAIT_DEVICE Floats<kCount> widen(const Pack<T, kCount>& pack) {
  Floats<kCount> values;
  PLAIT_UNROLL
  for (int k = 0; k < kCount; ++k) {
    const uint32_t word = pack.words[k * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, core::Half>) {
      values.at[k] = widen_half(static_cast<uint16_t>(k % 2 == 0 ? word : word >> 16));
    } else if constexpr (std::is_same_v<T, core::BFloat16>) {
      values.at[k] = __uint_as_float(k % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      values.at[k] = __uint_as_float(word);
    }
  }
  return values;
}

template <class T, int kCount>
PLAIT_DEVICE Pack<T, kCount> narrow(const Floats<kCount>& values) {
  Pack<T, kCount> pack;
  PLAIT_UNROLL
  for (int k = 0; k < pack.kWords; ++k) {
    if constexpr (std::is_same_v<T, float>) {
      pack.words[k] = __float_as_uint(values.at[k]);
    } else {
      pack.words[k] = round_pair(T{}, values.at[2 * k], values.at[2 * k + 1]);
    }
  }
  return pack;
}

// ---- Operands whose type only the launch knows --------------------------------------------------

// Loading is kept apart from widening, which would wait for the load.
template <int kCount = kPack>
struct AnyPack {
  uint32_t words[kCount];
};

template <int kCount = kPack>
PLAIT_DEVICE AnyPack<kCount> load_any(const Rows& rows, int64_t token, int64_t stream,
                                      int64_t column) {
  AnyPack<kCount> any = {};
  const auto fill = [&](const auto& pack) {
    PLAIT_UNROLL
    for (int k = 0; k < pack.kWords; ++k) any.words[k] = pack.words[k];
  };
  if (rows.dtype == PLAIT_FP32) {
    fill(load<kCount>(rows.at<float>(token, stream, column)));
  } else {
    fill(load<kCount>(rows.at<core::Half>(token, stream, column)));
  }
  return any;
}

template <int kCount>
PLAIT_DEVICE Floats<kCount> widen(const AnyPack<kCount>& any, plait_dtype dtype) {
  Floats<kCount> values;
  core::with_type(dtype, [&]<class T>() {
    Pack<T, kCount> pack;
    PLAIT_UNROLL
    for (int k = 0; k < pack.kWords; ++k) pack.words[k] = any.words[k];
    values = widen(pack);
  });
  return values;
}

template <int kCount = kPack>
PLAIT_DEVICE Floats<kCount> read(const Rows& rows, int64_t token, int64_t stream, int64_t column) {
  return widen(load_any<kCount>(rows, token, stream, column), rows.dtype);
}

template <int kCount>
PLAIT_DEVICE void write(const Rows& rows, int64_t token, int64_t stream, int64_t column,
                        const Floats<kCount>& values) {
  core::with_type(rows.dtype,
                  [&]<class T>() { store(rows.at<T>(token, stream, column), narrow<T>(values)); });
}

PLAIT_DEVICE float widen(float value) { return value; }
PLAIT_DEVICE float widen(core::Half value) { return widen_half(value.bits); }
PLAIT_DEVICE float widen(core::BFloat16 value) {
  return __uint_as_float(uint32_t{value.bits} << 16);
}

template <class T>
PLAIT_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(round_pair(T{}, value, 0))};
  }
}

PLAIT_DEVICE float get(const Numbers& numbers, int64_t token, int64_t i, int64_t j = 0) {
  float value = 0;
  core::with_type(numbers.dtype, [&]<class T>() { value = widen(*numbers.at<T>(token, i, j)); });
  return value;
}

// A token's whole matrix, in row-major order, behind one test of the type.
PLAIT_DEVICE void get_all(const Numbers& numbers, int64_t token, auto rows, auto columns,
                          float* to) {
  core::with_type(numbers.dtype, [&]<class T>() {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) to[i * columns + j] = widen(*numbers.at<T>(token, i, j));
    }
  });
}

PLAIT_DEVICE void put(const Numbers& numbers, int64_t token, int64_t i, int64_t j, float value) {
  core::with_type(numbers.dtype,
                  [&]<class T>() { *numbers.at<T>(token, i, j) = narrow<T>(value); });
}

// ---- Arithmetic ---------------------------------------------------------------------------------

template <int kCount>
PLAIT_DEVICE Floats<kCount> operator*(float factor, Floats<kCount> values) {
  PLAIT_UNROLL
  for (float& value : values.at) value *= factor;
  return values;
}

template <int kCount>
PLAIT_DEVICE Floats<kCount> operator*(Floats<kCount> a, const Floats<kCount>& b) {
  PLAIT_UNROLL
  for (int k = 0; k < kCount; ++k) a.at[k] *= b.at[k];
  return a;
}

// Where a sum starts: unlike +0, adding it changes no value's bits.
template <int kCount = kPack>
PLAIT_DEVICE Floats<kCount> empty_sum() {
  Floats<kCount> sum;
  PLAIT_UNROLL
  for (float& value : sum.at) value = -0.0F;
  return sum;
}

template <int kCount>
PLAIT_DEVICE void accumulate(Floats<kCount>& sum, float weight, const Floats<kCount>& values) {
  PLAIT_UNROLL
  for (int k = 0; k < kCount; ++k) sum.at[k] = fma(weight, values.at[k], sum.at[k]);
}

template <int kCount>
PLAIT_DEVICE void accumulate(float& sum, const Floats<kCount>& a, const Floats<kCount>& b) {
  PLAIT_UNROLL
  for (int k = 0; k < kCount; ++k) sum = fma(a.at[k], b.at[k], sum);
}

// Values as the sum of two bf16 parts, for the tensor cores: 16 bits of precision, in fp32's range.
template <int kCount = kPack>
struct Split {
  Pack<core::BFloat16, kCount> high, low;
};

template <int kCount>
PLAIT_DEVICE Split<kCount> split(Floats<kCount> values) {
  const auto high = narrow<core::BFloat16>(values);
  accumulate(values, -1, widen(high));
  return {high, narrow<core::BFloat16>(values)};
}

}  // namespace plait::cuda
