// Every PTX instruction that the kernels name, after the PTX ISA manual. The tests replace this file
// with one that does the same on a CPU, so nothing else may hold assembly.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/dtype.h"

#define PLAIT_DEVICE __device__ __forceinline__
#define PLAIT_UNROLL _Pragma("unroll")

namespace plait::cuda {

// The block's shared memory, of the size that the launch asked for.
PLAIT_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

// ---- Arithmetic ----------------------------------------------------------------------------------

// Within one unit in the last place. Subnormal values count as zero.
PLAIT_DEVICE float approximate_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Two values, rounded to nearest even, in the low and the high half of a word.
PLAIT_DEVICE uint32_t round_pair(core::BFloat16 /*type*/, float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

PLAIT_DEVICE uint32_t round_pair(core::Half /*type*/, float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

PLAIT_DEVICE float widen_half(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

// ---- Tensor cores --------------------------------------------------------------------------------

// c[16, 8] += a[16, 16] * b[16, 8], by a whole warp. With g = lane / 4 and t = lane % 4, and each word
// holding k = 2t and 2t + 1:
//   a = {a[g, k], a[g + 8, k], a[g, k + 8], a[g + 8, k + 8]}
//   b = {b[k, g], b[k + 8, g]}
//   c = {c[g, 2t], c[g, 2t + 1], c[g + 8, 2t], c[g + 8, 2t + 1]}
#define PLAIT_MMA(Type, name)                                                                  \
  PLAIT_DEVICE void mma(Type /*type*/, float (&c)[4], const uint32_t (&a)[4],                  \
                        const uint32_t (&b)[2]) {                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                   \
  }
PLAIT_MMA(core::BFloat16, "bf16")
PLAIT_MMA(core::Half, "f16")
#undef PLAIT_MMA

// ---- Memory --------------------------------------------------------------------------------------

PLAIT_DEVICE void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(line));
}

// Eight bytes that every block sees whole, with no order among other accesses.
PLAIT_DEVICE uint64_t load_relaxed(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from));
  return value;
}

PLAIT_DEVICE void store_relaxed(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" : : "l"(to), "l"(value));
}

// ---- One kernel starting while another ends ------------------------------------------------------

PLAIT_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

PLAIT_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

}  // namespace plait::cuda
