/* The part of the Ascend runtime's interface that mHC test programs use, carried out by Plait on
 * this machine's own hardware. No NPU is involved. See docs/ascend.md. */
#ifndef PLAIT_ASCEND_ACL_H
#define PLAIT_ASCEND_ACL_H

#include <stddef.h>
#include <stdint.h>

#define PLAIT_ACL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int aclError;
typedef uint16_t aclFloat16;
typedef void* aclrtContext;
typedef void* aclrtStream;
typedef void* aclrtEvent;

static const int ACL_SUCCESS = 0;
static const int ACL_ERROR_NONE = 0;
static const int ACL_ERROR_INVALID_PARAM = 100000;
static const int ACL_ERROR_RT_INVALID_DEVICEID = 107001;
static const int ACL_ERROR_BAD_ALLOC = 200000;
static const int ACL_ERROR_FAILURE = 500000;

typedef enum aclrtMemMallocPolicy {
  ACL_MEM_MALLOC_HUGE_FIRST,
  ACL_MEM_MALLOC_HUGE_ONLY,
  ACL_MEM_MALLOC_NORMAL_ONLY,
  ACL_MEM_MALLOC_HUGE_FIRST_P2P,
  ACL_MEM_MALLOC_HUGE_ONLY_P2P,
  ACL_MEM_MALLOC_NORMAL_ONLY_P2P,
} aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_HOST,
  ACL_MEMCPY_HOST_TO_DEVICE,
  ACL_MEMCPY_DEVICE_TO_HOST,
  ACL_MEMCPY_DEVICE_TO_DEVICE,
} aclrtMemcpyKind;

PLAIT_ACL_API aclError aclInit(const char* configPath);
PLAIT_ACL_API aclError aclFinalize(void);
/* The message of the calling thread's latest failure, or NULL. */
PLAIT_ACL_API const char* aclGetRecentErrMsg(void);

PLAIT_ACL_API aclError aclrtSetDevice(int32_t deviceId);
PLAIT_ACL_API aclError aclrtResetDevice(int32_t deviceId);
PLAIT_ACL_API aclError aclrtGetDeviceCount(uint32_t* count);
PLAIT_ACL_API const char* aclrtGetSocName(void);
PLAIT_ACL_API aclError aclrtSynchronizeDevice(void);

PLAIT_ACL_API aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId);
PLAIT_ACL_API aclError aclrtDestroyContext(aclrtContext context);

PLAIT_ACL_API aclError aclrtCreateStream(aclrtStream* stream);
PLAIT_ACL_API aclError aclrtDestroyStream(aclrtStream stream);
PLAIT_ACL_API aclError aclrtSynchronizeStream(aclrtStream stream);

PLAIT_ACL_API aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy);
PLAIT_ACL_API aclError aclrtFree(void* devPtr);
PLAIT_ACL_API aclError aclrtMallocHost(void** hostPtr, size_t size);
PLAIT_ACL_API aclError aclrtFreeHost(void* hostPtr);
PLAIT_ACL_API aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                                   aclrtMemcpyKind kind);
PLAIT_ACL_API aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                                        aclrtMemcpyKind kind, aclrtStream stream);
PLAIT_ACL_API aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count);

PLAIT_ACL_API aclError aclrtCreateEvent(aclrtEvent* event);
PLAIT_ACL_API aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
PLAIT_ACL_API aclError aclrtSynchronizeEvent(aclrtEvent event);
PLAIT_ACL_API aclError aclrtEventElapsedTime(float* ms, aclrtEvent startEvent, aclrtEvent endEvent);
PLAIT_ACL_API aclError aclrtDestroyEvent(aclrtEvent event);

#ifdef __cplusplus
}
#endif
#endif
