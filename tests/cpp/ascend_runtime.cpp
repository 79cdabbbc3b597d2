// The Ascend-style runtime, used as programs written for it do.
#include <cstring>
#include <string_view>
#include <thread>
#include <vector>

#include "acl/acl.h"
#include "core/dtype.h"
#include "expect.h"

using plait::core::BFloat16;
using plait::core::Half;

using Kernel = void(uint32_t, void*, uint8_t*, uint8_t*, uint8_t*, int64_t, int64_t, int64_t,
                    int64_t);
extern "C" Kernel mhc_pre_do, mhc_pre_do_fp32, mhc_pre_do_fp16, mhc_pre_do_bf16, mhc_post_do,
    mhc_post_do_fp32, mhc_post_do_fp16, mhc_post_do_bf16, mhc_res_do, mhc_res_do_fp32,
    mhc_res_do_fp16, mhc_res_do_bf16;

namespace {

using Values = std::vector<float>;

template <class T>
uint8_t* upload(const Values& values) {
  std::vector<T> host;
  for (const float value : values) host.push_back(plait::core::from_float<T>(value));
  void* device = nullptr;
  const size_t bytes = host.size() * sizeof(T);
  EXPECT(aclrtMalloc(&device, bytes, ACL_MEM_MALLOC_HUGE_FIRST) == ACL_SUCCESS);
  EXPECT(aclrtMemcpy(device, bytes, host.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE) == ACL_SUCCESS);
  return static_cast<uint8_t*>(device);
}

// Two batch items of two streams, each of two values.
template <class T, class H>
void expect_result(Kernel* kernel, const Values& in, const Values& h, const Values& expected) {
  for (const uint32_t blocks : {0U, 1U, 2U, 4000000000U}) {
    uint8_t* buffers[] = {upload<T>(in), upload<H>(h), upload<T>(Values(expected.size()))};
    kernel(blocks, nullptr, buffers[0], buffers[1], buffers[2], 2, 1, 2, 2);
    std::vector<T> got(expected.size());
    const size_t bytes = got.size() * sizeof(T);
    EXPECT(aclrtMemcpyAsync(got.data(), bytes, buffers[2], bytes, ACL_MEMCPY_DEVICE_TO_HOST,
                            nullptr) == ACL_SUCCESS);
    EXPECT(aclrtSynchronizeStream(nullptr) == ACL_SUCCESS);
    for (size_t i = 0; i < got.size(); ++i) EXPECT(plait::core::to_float(got[i]) == expected[i]);
    for (uint8_t* buffer : buffers) EXPECT(aclrtFree(buffer) == ACL_SUCCESS);
  }
}

template <class T, class H>
void expect_results(Kernel* pre, Kernel* post, Kernel* res) {
  const Values x = {1, 2, 3, 4, 5, 6, 7, 8};
  expect_result<T, H>(pre, x, {1, 10}, {31, 42, 75, 86});
  expect_result<T, H>(post, {1, 2, 3, 4}, {1, 10}, {1, 2, 10, 20, 3, 4, 30, 40});
  expect_result<T, H>(res, x, {1, 2, 10, 0}, {31, 42, 2, 4, 75, 86, 10, 12});
}

bool failed_with(aclError code, std::string_view words) {
  return code != ACL_SUCCESS &&
         std::string_view(aclGetRecentErrMsg()).find(words) != std::string_view::npos;
}

void failures_surface_once_at_their_own_stream() {
  aclrtStream stream = nullptr;
  EXPECT(aclrtCreateStream(&stream) == ACL_SUCCESS);
  uint8_t* const small = upload<float>({1, 2});
  uint8_t* const out = upload<float>({7, 7});
  mhc_pre_do(0, stream, small, small, out, 1, 1, 2, 2);
  EXPECT(aclrtSynchronizeStream(nullptr) == ACL_SUCCESS);
  EXPECT(failed_with(aclrtSynchronizeStream(stream), "in has room for 8 bytes"));
  EXPECT(aclrtSynchronizeStream(stream) == ACL_SUCCESS);
  mhc_post_do(0, stream, small, small, out, -1, 1, 1, 2);
  EXPECT(failed_with(aclrtSynchronizeDevice(), "batch is -1"));
  mhc_res_do(0, stream, small, small, out, INT64_MAX, 2, 2, 2);
  EXPECT(failed_with(aclrtDestroyStream(stream), "overflows"));
  EXPECT(failed_with(aclrtSynchronizeStream(stream), "destroyed"));
  EXPECT(reinterpret_cast<float*>(out)[0] == 7);

  EXPECT(failed_with(aclrtMemcpy(out, 4, small, 8, ACL_MEMCPY_DEVICE_TO_DEVICE), "count is 8"));
  EXPECT(failed_with(aclrtMemset(out + 4, 8, 0, 8), "room for 4 bytes"));
  EXPECT(aclrtMemset(out, 8, 0, 8) == ACL_SUCCESS && reinterpret_cast<float*>(out)[1] == 0);
  EXPECT(aclrtFree(out) == ACL_SUCCESS && aclrtFree(small) == ACL_SUCCESS);
  EXPECT(failed_with(aclrtFree(out), "already freed"));
  EXPECT(failed_with(aclrtSetDevice(1), "deviceId is 1"));
}

void events_measure_milliseconds() {
  aclrtEvent start = nullptr;
  aclrtEvent end = nullptr;
  float elapsed = 0;
  EXPECT(aclrtCreateEvent(&start) == ACL_SUCCESS && aclrtCreateEvent(&end) == ACL_SUCCESS);
  EXPECT(aclrtRecordEvent(start, nullptr) == ACL_SUCCESS);
  EXPECT(failed_with(aclrtEventElapsedTime(&elapsed, start, end), "never recorded"));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT(aclrtRecordEvent(end, nullptr) == ACL_SUCCESS);
  EXPECT(aclrtSynchronizeEvent(end) == ACL_SUCCESS);
  EXPECT(aclrtEventElapsedTime(&elapsed, start, end) == ACL_SUCCESS);
  EXPECT(elapsed >= 20 && elapsed < 20000);  // the unit, and no claim about speed
  EXPECT(aclrtDestroyEvent(start) == ACL_SUCCESS && aclrtDestroyEvent(end) == ACL_SUCCESS);
}

}  // namespace

int main() {
  uint32_t devices = 0;
  aclrtContext context = nullptr;
  void* host = nullptr;
  EXPECT(aclInit(nullptr) == ACL_SUCCESS && aclrtSetDevice(0) == ACL_SUCCESS);
  EXPECT(aclrtGetDeviceCount(&devices) == ACL_SUCCESS && devices == 1);
  EXPECT(std::strcmp(aclrtGetSocName(), "PlaitCPU") == 0);
  EXPECT(aclrtCreateContext(&context, 0) == ACL_SUCCESS);
  EXPECT(aclrtMallocHost(&host, 16) == ACL_SUCCESS && aclrtFreeHost(host) == ACL_SUCCESS);
  expect_results<float, float>(mhc_pre_do, mhc_post_do, mhc_res_do);
  expect_results<float, float>(mhc_pre_do_fp32, mhc_post_do_fp32, mhc_res_do_fp32);
  expect_results<Half, Half>(mhc_pre_do_fp16, mhc_post_do_fp16, mhc_res_do_fp16);
  expect_results<BFloat16, float>(mhc_pre_do_bf16, mhc_post_do_bf16, mhc_res_do_bf16);
  failures_surface_once_at_their_own_stream();
  events_measure_milliseconds();
  EXPECT(aclrtDestroyContext(context) == ACL_SUCCESS);
  EXPECT(aclrtResetDevice(0) == ACL_SUCCESS && aclFinalize() == ACL_SUCCESS);
  return failures != 0;
}
