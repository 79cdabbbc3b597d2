// Runs a grid of GPU threads on the calling CPU thread, each as a fiber.
//
// A warp runs as far ahead as its barriers allow, and the order of the warps and of the blocks
// changes, so that a missing barrier shows. Shared memory starts out as NaN.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <functional>

namespace shim {

struct Index {
  unsigned x, y, z;
};

// Those of the thread that is running.
inline thread_local Index threadIdx, blockIdx, blockDim, gridDim;
inline thread_local std::byte* shared_memory;

inline int lane() { return static_cast<int>(threadIdx.x % 32); }

using Body = std::function<void()>;

// With `together`, every block is alive at once.
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, bool together,
              const Body& body);

[[noreturn]] void fault(const char* what);

// Waits for every thread of the block that has not ended.
void meet_block();

// Lets other warps and blocks run. A loop that waits for them must call this.
void yield();

// Asynchronous work of the running thread. It is done as late as it may be, so that a missing wait
// shows: `complete` does all but the last `pending` commits.
void defer(Body work);
void commit();
void complete(size_t pending);

// Shows `bytes` to the warp, and returns all 32 lanes', valid until the next exchange.
inline constexpr size_t kMostExchanged = 32;
const void* exchange_bytes(const void* value, size_t bytes);

template <class T>
const T* exchange(const T& value) {
  static_assert(sizeof(T) <= kMostExchanged);
  return static_cast<const T*>(exchange_bytes(&value, sizeof value));
}

}  // namespace shim
