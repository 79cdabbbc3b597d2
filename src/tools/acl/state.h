// What the runtime remembers: its handles and allocations, and each stream's pending failure.
//
// Work runs in the order of the calls: on the CPU at once, and on a GPU in one queue. That is one
// valid schedule of ordered streams, and it leaves a stream nothing to hold but the first failure
// since it was last synchronised.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>

#include "acl/acl.h"
#include "common/device.h"

namespace plait::acl {

struct Failure : std::runtime_error {
  Failure(aclError status, const std::string& message) : runtime_error(message), code(status) {}
  aclError code;
};

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw Failure(ACL_ERROR_INVALID_PARAM, message.str());
}

struct Allocation {
  std::shared_ptr<void> memory;
  size_t size;
};

struct State {
  std::mutex mutex;
  std::set<void*> contexts;
  std::map<void*, std::optional<Failure>> streams = {{nullptr, std::nullopt}};
  std::map<void*, devices::Mark> events;
  std::map<uintptr_t, Allocation> allocations;
  uintptr_t handles_made = 0;

  // Handles are never reused, so a stale one is always noticed.
  // NOLINTNEXTLINE(performance-no-int-to-ptr): opaque, and never dereferenced
  void* new_handle() { return reinterpret_cast<void*>(++handles_made); }
};

State& state();

// The one that PLAIT_ACL_DEVICE names.
const devices::Device& device();

template <class Handles>
auto find_handle(Handles& handles, const char* name, void* handle) {
  const auto found = handles.find(handle);
  require(found != handles.end(), name, " is ", handle,
          ", which was never created or is destroyed");
  return found;
}

// Where `pointer` lies in memory from aclrtMalloc, `bytes` must fit there. Takes the lock.
void require_room(const char* name, const void* pointer, size_t bytes);

// The failure that the current exception stands for, with `function` in front of its message.
Failure current_failure(const char* function);

// Makes the failure the calling thread's latest, and prints it: programs written for this
// interface show only the code.
aclError report(const Failure& failure);

template <class Body>
aclError guard(const char* function, const Body& body) {
  try {
    body();
    return ACL_SUCCESS;
  } catch (const std::exception&) {
    return report(current_failure(function));
  }
}

template <class Body>
aclError with_state(const char* function, const Body& body) {
  return guard(function, [&] {
    const std::scoped_lock lock(state().mutex);
    body(state());
  });
}

}  // namespace plait::acl
