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
static const int ACL_ERROR_UNINITIALIZE = 100001;
static const int ACL_ERROR_REPEAT_INITIALIZE = 100002;
static const int ACL_ERROR_RT_PARAM_INVALID = 107000;
static const int ACL_ERROR_RT_INVALID_DEVICEID = 107001;
static const int ACL_ERROR_BAD_ALLOC = 200000;
static const int ACL_ERROR_RT_MEMORY_ALLOCATION = 207001;
static const int ACL_ERROR_INTERNAL_ERROR = 500000;
static const int ACL_ERROR_FAILURE = 500001;
static const int ACL_ERROR_RT_FAILURE = 500003;
#define ACL_RT_SUCCESS 0

typedef enum aclDataType {
  ACL_DT_UNDEFINED = -1,
  ACL_FLOAT = 0,
  ACL_FLOAT16 = 1,
  ACL_INT8 = 2,
  ACL_INT32 = 3,
  ACL_UINT8 = 4,
  ACL_INT16 = 6,
  ACL_UINT16 = 7,
  ACL_UINT32 = 8,
  ACL_INT64 = 9,
  ACL_UINT64 = 10,
  ACL_DOUBLE = 11,
  ACL_BOOL = 12,
  ACL_BF16 = 27,
} aclDataType;

typedef enum aclrtRunMode {
  ACL_DEVICE,
  ACL_HOST,
} aclrtRunMode;

/* The last two may be added to any other, and change nothing here. */
typedef enum aclrtMemMallocPolicy {
  ACL_MEM_MALLOC_HUGE_FIRST,
  ACL_MEM_MALLOC_HUGE_ONLY,
  ACL_MEM_MALLOC_NORMAL_ONLY,
  ACL_MEM_MALLOC_HUGE_FIRST_P2P,
  ACL_MEM_MALLOC_HUGE_ONLY_P2P,
  ACL_MEM_MALLOC_NORMAL_ONLY_P2P,
  ACL_MEM_TYPE_LOW_BAND_WIDTH = 0x0100,
  ACL_MEM_TYPE_HIGH_BAND_WIDTH = 0x1000,
} aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_HOST,
  ACL_MEMCPY_HOST_TO_DEVICE,
  ACL_MEMCPY_DEVICE_TO_HOST,
  ACL_MEMCPY_DEVICE_TO_DEVICE,
  ACL_MEMCPY_DEFAULT,
} aclrtMemcpyKind;

PLAIT_ACL_API float aclFloat16ToFloat(aclFloat16 value);
PLAIT_ACL_API aclFloat16 aclFloatToFloat16(float value);

PLAIT_ACL_API aclError aclInit(const char* configPath);
PLAIT_ACL_API aclError aclFinalize(void);
/* The message of the calling thread's latest failure, or NULL. */
PLAIT_ACL_API const char* aclGetRecentErrMsg(void);

PLAIT_ACL_API aclError aclrtSetDevice(int32_t deviceId);
PLAIT_ACL_API aclError aclrtGetDevice(int32_t* deviceId);
PLAIT_ACL_API aclError aclrtGetRunMode(aclrtRunMode* runMode);
PLAIT_ACL_API aclError aclrtResetDevice(int32_t deviceId);
PLAIT_ACL_API aclError aclrtGetDeviceCount(uint32_t* count);
PLAIT_ACL_API const char* aclrtGetSocName(void);
PLAIT_ACL_API aclError aclrtSynchronizeDevice(void);

PLAIT_ACL_API aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId);
PLAIT_ACL_API aclError aclrtSetCurrentContext(aclrtContext context);
PLAIT_ACL_API aclError aclrtDestroyContext(aclrtContext context);

PLAIT_ACL_API aclError aclrtCreateStream(aclrtStream* stream);
PLAIT_ACL_API aclError aclrtDestroyStream(aclrtStream stream);
PLAIT_ACL_API aclError aclrtSynchronizeStream(aclrtStream stream);
PLAIT_ACL_API aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);

PLAIT_ACL_API aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy);
PLAIT_ACL_API aclError aclrtFree(void* devPtr);
PLAIT_ACL_API aclError aclrtMallocHost(void** hostPtr, size_t size);
PLAIT_ACL_API aclError aclrtFreeHost(void* hostPtr);
PLAIT_ACL_API aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                                   aclrtMemcpyKind kind);
PLAIT_ACL_API aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                                        aclrtMemcpyKind kind, aclrtStream stream);
PLAIT_ACL_API aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count);
PLAIT_ACL_API aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count,
                                        aclrtStream stream);

PLAIT_ACL_API aclError aclrtCreateEvent(aclrtEvent* event);
PLAIT_ACL_API aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
PLAIT_ACL_API aclError aclrtSynchronizeEvent(aclrtEvent event);
PLAIT_ACL_API aclError aclrtEventElapsedTime(float* ms, aclrtEvent startEvent, aclrtEvent endEvent);
PLAIT_ACL_API aclError aclrtDestroyEvent(aclrtEvent event);

#ifdef __cplusplus
}
#endif
#endif
