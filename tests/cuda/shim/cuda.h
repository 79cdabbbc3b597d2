// Stands in for the driver's header: contexts, and tensor maps of two dimensions, 16-bit values and
// one swizzle.
#pragma once

#include <cstddef>
#include <cstdint>

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_CONTEXT };
enum {
  CU_TENSOR_MAP_DATA_TYPE_UINT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
};

using CUcontext = const struct DeviceContext*;
struct DeviceContext {};

namespace shim {
inline constexpr DeviceContext kPrimaryContext;
inline thread_local CUcontext current_context = nullptr;  // only cudaSetDevice binds it
}  // namespace shim

inline CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = shim::current_context;
  return CUDA_SUCCESS;
}

inline CUresult cuCtxSetCurrent(CUcontext context) {
  shim::current_context = context;
  return CUDA_SUCCESS;
}

struct CUtensorMap {
  const std::byte* data;
  uint64_t inner, outer, stride_bytes;
  uint32_t box_rows;
};

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int /*type*/, int /*rank*/, void* data,
                                       const uint64_t* sizes, const uint64_t* strides,
                                       const uint32_t* box, const uint32_t* /*steps*/,
                                       int /*interleave*/, int /*swizzle*/, int /*promotion*/,
                                       int /*fill*/) {
  if (shim::current_context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *map = {static_cast<std::byte*>(data), sizes[0], sizes[1], strides[0], box[1]};
  const bool is_valid = (reinterpret_cast<uintptr_t>(data) | strides[0]) % 16 == 0 &&
                        sizes[0] > 0 && sizes[1] > 0 && strides[0] >= 2 * sizes[0] &&
                        box[0] == 64 && box[1] > 0 && box[1] <= 256;
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
