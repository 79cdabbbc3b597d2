// A whole program in the Ascend style, which sees only the installed headers and libraries.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "acl/acl_rt.h"

extern "C" void mhc_pre_do_fp16(uint32_t blockDim, void* stream, uint8_t* in, uint8_t* h,
                                uint8_t* out, int64_t batch, int64_t seq_len, int64_t dim,
                                int64_t num_streams);

// Huawei's values.
static_assert(ACL_ERROR_INTERNAL_ERROR == 500000 && ACL_ERROR_FAILURE == 500001);
static_assert(ACL_MEMCPY_DEFAULT == 4 && ACL_MEM_TYPE_HIGH_BAND_WIDTH == 0x1000 && ACL_HOST == 1);

namespace {

void check(aclError status) {
  if (status != ACL_SUCCESS) std::exit(1);
}

uint8_t* upload(const std::vector<float>& values) {
  std::vector<aclFloat16> halves(values.size());
  for (size_t i = 0; i < values.size(); ++i) halves[i] = aclFloatToFloat16(values[i]);
  void* memory = nullptr;
  const size_t bytes = halves.size() * sizeof(aclFloat16);
  check(aclrtMalloc(&memory, bytes, ACL_MEM_TYPE_HIGH_BAND_WIDTH));
  check(aclrtMemcpy(memory, bytes, halves.data(), bytes, ACL_MEMCPY_DEFAULT));
  return static_cast<uint8_t*>(memory);
}

}  // namespace

int main() {
  aclrtRunMode mode = ACL_DEVICE;
  int32_t device = -1;
  aclrtContext context = nullptr;
  aclrtStream stream = nullptr;
  aclrtEvent event = nullptr;
  check(aclInit(nullptr));
  check(aclrtGetRunMode(&mode));
  check(aclrtGetDevice(&device));
  check(aclrtCreateContext(&context, device));
  check(aclrtSetCurrentContext(context));
  check(aclrtCreateStream(&stream));
  check(aclrtCreateEvent(&event));

  uint8_t* const out = upload({9, 9, 9});
  check(aclrtMemsetAsync(out, 6, 0, 6, stream));
  mhc_pre_do_fp16(0, stream, upload({1, 2, 3, 4}), upload({0.5, 10}), out, 1, 1, 2, 2);
  check(aclrtRecordEvent(event, stream));
  check(aclrtStreamWaitEvent(nullptr, event));
  check(aclrtSynchronizeStream(stream));
  aclFloat16 results[3];
  check(aclrtMemcpy(results, sizeof results, out, sizeof results, ACL_MEMCPY_DEVICE_TO_HOST));
  std::printf("mode %d:", static_cast<int>(mode));
  for (const aclFloat16 result : results) std::printf(" %g", aclFloat16ToFloat(result));
  check(aclFinalize());
}
