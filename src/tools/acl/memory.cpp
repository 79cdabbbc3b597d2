// Device and host memory.
#include "acl/state.h"
#include "plait/plait.h"

using namespace plait::acl;

namespace {

void allocate(State& runtime, const plait::devices::Device& owner, const char* name, void** pointer,
              size_t size, bool huge_pages) {
  require(pointer != nullptr, name, " is null");
  require(size > 0, "size is 0");
  const std::shared_ptr<void> memory = owner.allocate(size);
  if (!memory) {
    throw Failure(ACL_ERROR_BAD_ALLOC, "size is " + std::to_string(size) + "; out of memory");
  }
  if (huge_pages && owner.kind() == PLAIT_CPU) plait_advise_huge_pages(memory.get(), size);
  runtime.allocations[reinterpret_cast<uintptr_t>(memory.get())] = {memory, size};
  *pointer = memory.get();
}

void release(State& runtime, const char* name, void* pointer) {
  require(runtime.allocations.erase(reinterpret_cast<uintptr_t>(pointer)) == 1, name, " is ",
          pointer, ", which was never allocated or is already freed");
}

void copy(void* dst, size_t destMax, const void* src, size_t count) {
  require(count <= destMax, "count is ", count, ", more than destMax, which is ", destMax);
  require_room("dst", dst, count);
  require_room("src", src, count);
  device().copy(dst, src, count);
}

void fill(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  require(count <= maxCount, "count is ", count, ", more than maxCount, which is ", maxCount);
  require_room("devPtr", devPtr, count);
  device().fill(devPtr, value, count);
}

void require_stream(aclrtStream stream) {
  const std::scoped_lock lock(state().mutex);
  find_handle(state().streams, "stream", stream);
}

}  // namespace

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy) {
  return with_state(__func__, [&](State& runtime) {
    const int pages = policy & 0xff;
    allocate(runtime, device(), "devPtr", devPtr, size,
             pages != ACL_MEM_MALLOC_NORMAL_ONLY && pages != ACL_MEM_MALLOC_NORMAL_ONLY_P2P);
  });
}

aclError aclrtFree(void* devPtr) {
  return with_state(__func__, [&](State& runtime) { release(runtime, "devPtr", devPtr); });
}

aclError aclrtMallocHost(void** hostPtr, size_t size) {
  return with_state(__func__, [&](State& runtime) {
    allocate(runtime, plait::devices::device(PLAIT_CPU), "hostPtr", hostPtr, size, true);
  });
}

aclError aclrtFreeHost(void* hostPtr) {
  return with_state(__func__, [&](State& runtime) { release(runtime, "hostPtr", hostPtr); });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                     aclrtMemcpyKind /*kind*/) {
  return guard(__func__, [&] { copy(dst, destMax, src, count); });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                          aclrtMemcpyKind /*kind*/, aclrtStream stream) {
  return guard(__func__, [&] {
    require_stream(stream);
    copy(dst, destMax, src, count);
  });
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  return guard(__func__, [&] { fill(devPtr, maxCount, value, count); });
}

aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
  return guard(__func__, [&] {
    require_stream(stream);
    fill(devPtr, maxCount, value, count);
  });
}
