// Every PTX instruction that the kernels name, after the PTX ISA manual. The tests replace this
// file with one that does the same on a CPU, so nothing else may hold assembly.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "core/dtype.h"

#define PLAIT_DEVICE __device__ __forceinline__
#define PLAIT_UNROLL _Pragma("unroll")
#define PLAIT_NO_UNROLL _Pragma("unroll 1")

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PLAIT_HAS_HOPPER_INSTRUCTIONS 1
#else
#define PLAIT_HAS_HOPPER_INSTRUCTIONS 0
#endif

namespace plait::cuda {

// The block's shared memory, of the size that the launch asked for.
PLAIT_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

PLAIT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// ---- Arithmetic ---------------------------------------------------------------------------------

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

// ---- Tensor cores -------------------------------------------------------------------------------

// c[16, 8] += a[16, 16] * b[16, 8], by a whole warp. With g = lane / 4 and t = lane % 4, and each
// word holding k = 2t and 2t + 1:
//   a = {a[g, k], a[g + 8, k], a[g, k + 8], a[g + 8, k + 8]}
//   b = {b[k, g], b[k + 8, g]}
//   c = {c[g, 2t], c[g, 2t + 1], c[g + 8, 2t], c[g + 8, 2t + 1]}
#define PLAIT_MMA(Type, name)                                                           \
  PLAIT_DEVICE void mma(Type /*type*/, float (&c)[4], const uint32_t (&a)[4],           \
                        const uint32_t (&b)[2]) {                                       \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));   \
  }
PLAIT_MMA(core::BFloat16, "bf16")
PLAIT_MMA(core::Half, "f16")
#undef PLAIT_MMA

// Four 8-by-8 matrices of 16-bit values, whose rows' addresses the lanes give in turn. Word i gets
// matrix i's elements [g, 2t] and [g, 2t + 1], or if transposed [2t, g] and [2t + 1, g].
template <bool kTransposed>
PLAIT_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
#define PLAIT_LDMATRIX(form)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(shared_address(row)))
  if constexpr (kTransposed) {
    PLAIT_LDMATRIX(".trans");
  } else {
    PLAIT_LDMATRIX("");
  }
#undef PLAIT_LDMATRIX
}

// ---- Memory -------------------------------------------------------------------------------------

PLAIT_DEVICE void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(line));
}

// Eight bytes that every block sees whole, with no order among other accesses.
PLAIT_DEVICE void load_relaxed_if(bool is_wanted, const uint64_t* from, uint64_t& value) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted ld.relaxed.gpu.global.b64 %0, [%1]; }"
      : "+l"(value)
      : "l"(from), "r"(int{is_wanted}));
}

PLAIT_DEVICE void store_relaxed(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" : : "l"(to), "l"(value));
}

// These two order all other accesses around them, as every GPU and the host see them.
PLAIT_DEVICE uint64_t load_acquire_from_peer(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.sys.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

PLAIT_DEVICE void store_release_to_peer(uint64_t* to, uint64_t value) {
  asm volatile("st.release.sys.b64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

PLAIT_DEVICE void fence_for_peers() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }

// Starts copying `bytes` to shared memory, and filling the rest of 16 with zeros.
PLAIT_DEVICE void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}

PLAIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of this thread's commits but the last few.
template <int kPending>
PLAIT_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// ---- Clocks -------------------------------------------------------------------------------------

PLAIT_DEVICE int64_t cycles_now() {
  int64_t cycles;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(cycles) : : "memory");
  return cycles;
}

PLAIT_DEVICE int64_t nanoseconds_now() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) : : "memory");
  return time;
}

// ---- Hopper: barriers and TMA -------------------------------------------------------

// A phase ends when `count` threads have arrived, and all the bytes that they expect.
PLAIT_DEVICE void init_barrier(uint64_t* barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async.shared::cta;"
               :
               : "r"(shared_address(barrier)), "r"(count)
               : "memory");
}

PLAIT_DEVICE void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(shared_address(barrier)) : "memory");
}

PLAIT_DEVICE void arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase that has this parity. The one before the first counts as ended.
PLAIT_DEVICE void await_barrier(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "@!done bra again; }"
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

// Starts copying the map's box at (inner, outer), with zeros beyond the array's ends.
PLAIT_DEVICE void copy_box(void* to, const CUtensorMap* map, int inner, int outer,
                           uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];"
      :
      : "r"(shared_address(to)), "l"(map), "r"(inner), "r"(outer), "r"(shared_address(barrier))
      : "memory");
}

// ---- Hopper: products by four warps at once, which run while the threads go on ------------------

// Four warps together give registers back to their block, or take more.
template <int kRegisters>
PLAIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
PLAIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

// Keeps the compiler from moving any use of the sums past this point.
template <int kTiles>
PLAIT_DEVICE void pin(float (&sums)[kTiles][4]) {
  PLAIT_UNROLL
  for (int k = 0; k < 4 * kTiles; ++k) asm volatile("" : "+f"(sums[k / 4][k % 4]) : : "memory");
}

template <int kTiles>
PLAIT_DEVICE void begin_wgmma(float (&sums)[kTiles][4]) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

PLAIT_DEVICE void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <int kPending, int kTiles>
PLAIT_DEVICE void await_wgmma(float (&sums)[kTiles][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
  pin(sums);
}

// c[64, n] = a[64, 16] * b[16, n], plus c if `adds`. Both operands are descriptors of shared
// memory. Each warp has 16 rows of c, in the tiles of `mma`.
// clang-format off
#define PLAIT_NAMES_64  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLAIT_NAMES_128 PLAIT_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PLAIT_NAMES_256 PLAIT_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PLAIT_SUMS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define PLAIT_SUMS_32(i) PLAIT_SUMS_8(i), PLAIT_SUMS_8((i) + 1), PLAIT_SUMS_8((i) + 2), PLAIT_SUMS_8((i) + 3)
#define PLAIT_SUMS_64(i) PLAIT_SUMS_32(i), PLAIT_SUMS_32((i) + 4)
#define PLAIT_SUMS_128(i) PLAIT_SUMS_64(i), PLAIT_SUMS_64((i) + 8)
#define PLAIT_SUMS_256(i) PLAIT_SUMS_128(i), PLAIT_SUMS_128((i) + 16)
#define PLAIT_WGMMA(Type, name, n, a_b, adds_name, transposes)                                    \
  template <bool kATransposed, bool kBTransposed>                                                 \
  PLAIT_DEVICE void wgmma(Type, float (&c)[(n) / 8][4], uint64_t a, uint64_t b, bool adds) {      \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds_name ", 0;"                         \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." name "." name                  \
                 " {" PLAIT_NAMES_##n "}, " a_b ", adds, 1, 1, " transposes "; }"                 \
                 : PLAIT_SUMS_##n(0)                                                              \
                 : "l"(a), "l"(b), "r"(int{adds}), "n"(int{kATransposed}), "n"(int{kBTransposed})); \
  }
#define PLAIT_WGMMAS(Type, name)                                   \
  PLAIT_WGMMA(Type, name, 64, "%32, %33", "%34", "%35, %36")       \
  PLAIT_WGMMA(Type, name, 128, "%64, %65", "%66", "%67, %68")      \
  PLAIT_WGMMA(Type, name, 256, "%128, %129", "%130", "%131, %132")
PLAIT_WGMMAS(core::BFloat16, "bf16")
PLAIT_WGMMAS(core::Half, "f16")
// clang-format on

// ---- One kernel starting while another ends -----------------------------------------------------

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
