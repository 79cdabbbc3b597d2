// Stands in for CUDA's header, so that a host compiler builds the real kernels and launchers. It
// has only what they use. Device memory is host memory.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda.h"
#include "grid.h"
#include "streams.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using shim::blockDim;
using shim::blockIdx;
using shim::gridDim;
using shim::threadIdx;

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int k = 0; k < 4; ++k) result |= (bytes >> 8 * (selector >> 4 * k & 7) & 0xff) << 8 * k;
  return result;
}

inline void __syncthreads() { shim::meet_block(); }

inline void __syncwarp() { shim::exchange(0); }

inline float __shfl_sync(unsigned /*lanes*/, float value, int lane, int width) {
  return shim::exchange(value)[shim::lane() / width * width + lane % width];
}

inline float __shfl_xor_sync(unsigned /*lanes*/, float value, int mask) {
  return shim::exchange(value)[shim::lane() ^ mask];
}
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorCooperativeLaunchTooLarge,
  cudaErrorPeerAccessAlreadyEnabled
};
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed, cudaStreamCaptureModeThreadLocal };
enum {
  cudaMemAllocationTypePinned,
  cudaMemLocationTypeDevice,
  cudaMemPoolAttrReleaseThreshold,
  cudaMemcpyDefault,
  cudaEnableDefault,
  cudaStreamNonBlocking,
  cudaEventDisableTiming,
  cudaHostAllocMapped,
  cudaHostAllocPortable,
  cudaIpcMemLazyEnablePeerAccess,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaLaunchAttributeCooperative,
  cudaLaunchAttributeProgrammaticStreamSerialization,
};

using cudaStream_t = struct Stream*;
using cudaMemPool_t = struct Pool*;
using cudaGraph_t = Graph*;
using cudaGraphExec_t = Graph*;
using cudaEvent_t = struct Event*;

struct cudaDeviceProp {
  const char* name;
  int major, minor, multiProcessorCount, l2CacheSize;
  size_t totalGlobalMem, sharedMemPerBlockOptin;
};

struct cudaFuncAttributes {
  int ptxVersion, maxDynamicSharedSizeBytes;
  size_t sharedSizeBytes;
};

struct cudaIpcMemHandle_t {
  char reserved[64];
};

struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
};

struct cudaMemPoolProps {
  int allocType;
  struct {
    int type, id;
  } location;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int cooperative, programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  shim::Index gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int kind);
cudaError_t cudaMemset(void* memory, int value, size_t bytes);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int version,
                                             int flags, void* result);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, int attribute, int value);
cudaError_t cudaEventCreate(cudaEvent_t* event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream = nullptr);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int flags, int priority);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int flags);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

// With one device in one process, these have little or nothing to do.
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int /*device*/) {
  shim::current_context = &shim::kPrimaryContext;
  return cudaSuccess;
}
inline cudaError_t cudaDeviceEnablePeerAccess(int /*device*/, int /*flags*/) {
  return cudaErrorInvalidValue;
}
inline cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* /*handle*/, void* /*memory*/) {
  return cudaSuccess;
}
inline cudaError_t cudaIpcOpenMemHandle(void** /*memory*/, cudaIpcMemHandle_t /*handle*/,
                                        int /*flags*/) {
  return cudaErrorInvalidValue;
}
inline cudaError_t cudaDeviceGetStreamPriorityRange(int* /*least*/, int* /*greatest*/) {
  return cudaSuccess;
}
inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, int /*flags*/) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int /*flags*/) {
  return cudaEventCreate(event);
}
inline cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph) {
  *ready = graph;
  return cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}
inline cudaError_t cudaMemPoolCreate(cudaMemPool_t* /*pool*/, const cudaMemPoolProps* /*kind*/) {
  return cudaSuccess;
}
inline cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, int /*name*/, void* /*value*/) {
  return cudaSuccess;
}
inline cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t /*pool*/,
                                           cudaStream_t /*stream*/) {
  return cudaMalloc(memory, bytes);
}
// A graph keeps its memory.
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  if (stream == nullptr || stream->capture == nullptr)
    shim::enqueue(stream, [=] { cudaFree(memory); });
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind,
                                   cudaStream_t stream) {
  shim::enqueue(stream, [=] { cudaMemcpy(to, from, bytes, kind); });
  return cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  shim::enqueue(stream, [=] { cudaMemset(memory, value, bytes); });
  return cudaSuccess;
}

namespace shim {
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const Body& body);
}

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job),
                               const Job& job) {
  return shim::launch(*config, reinterpret_cast<void*>(kernel), [=] { kernel(job); });
}
