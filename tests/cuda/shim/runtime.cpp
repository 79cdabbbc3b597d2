// The emulated GPU's runtime. It has few multiprocessors and a tiny cache, so that small problems
// take the paths that large ones do on hardware. SHIM_ARCHITECTURE chooses 80 or 90, and
// SHIM_USABLE_SMS gives the process only part of the GPU.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "cuda_runtime.h"

namespace {

constexpr unsigned kMultiprocessors = 14;
constexpr size_t kMemoryBytes = size_t{8} << 30;
constexpr size_t kMargin = 1024;  // of NaN, on each side of an allocation

std::mutex mutex;
std::map<const std::byte*, size_t> allocations;
std::map<const void*, size_t> shared_limits;

int setting(const char* name, int otherwise) {
  const char* const text = std::getenv(name);
  return text == nullptr ? otherwise : static_cast<int>(std::strtol(text, nullptr, 10));
}

int architecture() { return setting("SHIM_ARCHITECTURE", 90); }
unsigned usable_multiprocessors() { return setting("SHIM_USABLE_SMS", kMultiprocessors); }

size_t most_shared_bytes() { return (architecture() == 90 ? 227 : 99) << 10; }

// The caller holds the mutex.
size_t shared_limit_of(const void* kernel) {
  return shared_limits.try_emplace(kernel, 48 << 10).first->second;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {"Emulated GPU", architecture() / 10, architecture() % 10, kMultiprocessors,
                 512 << 10,      kMemoryBytes,        most_shared_bytes()};
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::scoped_lock lock(mutex);
  const auto* const address = static_cast<const std::byte*>(pointer);
  const auto after = allocations.upper_bound(address);
  const bool is_ours =
      after != allocations.begin() && address < std::prev(after)->first + std::prev(after)->second;
  *attributes = {is_ours ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered, 0};
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  void* start = nullptr;
  if (bytes > kMemoryBytes || posix_memalign(&start, 256, bytes + 2 * kMargin) != 0) {
    return cudaErrorMemoryAllocation;
  }
  std::memset(start, 0xff, bytes + 2 * kMargin);
  *memory = static_cast<std::byte*>(start) + kMargin;
  const std::scoped_lock lock(mutex);
  allocations[static_cast<std::byte*>(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const std::scoped_lock lock(mutex);
  auto* const start = static_cast<std::byte*>(memory);
  const auto found = allocations.extract(start);
  if (found.empty()) shim::fault("memory was freed that is not allocated");
  for (const std::byte* margin : {start - kMargin, start + found.mapped()}) {
    if (std::count(margin, margin + kMargin, std::byte{0xff}) != kMargin) {
      shim::fault("a kernel wrote beyond an allocation");
    }
  }
  std::free(start - kMargin);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int /*kind*/) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* memory, int value, size_t bytes) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int /*version*/,
                                             int /*flags*/, void* /*result*/) {
  const std::map<std::string_view, void*> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)}};
  *function = functions.at(name);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const std::scoped_lock lock(mutex);
  *attributes = {architecture(), static_cast<int>(shared_limit_of(kernel)), 0};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, int /*attribute*/, int value) {
  if (static_cast<size_t>(value) > most_shared_bytes()) return cudaErrorInvalidValue;
  if (static_cast<size_t>(value) < most_shared_bytes())
    shim::fault("a limit below the most shared memory could refuse another thread's launch");
  const std::scoped_lock lock(mutex);
  shared_limits[kernel] = value;
  return cudaSuccess;
}

cudaError_t shim::launch(const cudaLaunchConfig_t& config, const void* kernel, const Body& body) {
  std::unique_lock lock(mutex);
  const unsigned blocks = config.gridDim.x;
  const unsigned threads = config.blockDim.x;
  const bool together = config.numAttrs > 0 && config.attrs->id == cudaLaunchAttributeCooperative;
  if (blocks == 0 || threads == 0 || threads > 1024 || threads % 32 != 0 ||
      config.dynamicSmemBytes > shared_limit_of(kernel)) {
    return cudaErrorInvalidValue;
  }
  if (together && blocks > usable_multiprocessors()) return cudaErrorCooperativeLaunchTooLarge;
  lock.unlock();  // the kernel may wait for another thread's
  enqueue(config.stream, [=, bytes = config.dynamicSmemBytes] {
    run_grid(blocks, threads, bytes, together, body);
  });
  return cudaSuccess;
}
