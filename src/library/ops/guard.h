// The boundary that no exception crosses.
#pragma once

#include <new>

#include "core/error.h"

namespace plait::ops {

// Keeps "operation: message" for plait_last_error, and returns `status`.
plait_status report(plait_status status, const char* operation, const char* message) noexcept;

// Zero without a group.
uint64_t calls_on(const plait_group* group) noexcept;

template <class Body>
plait_status guard(const char* operation, const Body& body) noexcept {
  try {
    body();
    return PLAIT_OK;
  } catch (const core::Error& error) {
    return report(error.status(), operation, error.what());
  } catch (const std::bad_alloc&) {
    return report(PLAIT_OUT_OF_MEMORY, operation, "out of memory");
  } catch (const std::exception& error) {
    return report(PLAIT_RUNTIME_ERROR, operation, error.what());
  }
}

// The same for a call that the ranks of `group` make together. However it fails, it is counted, so
// that no rank pairs it with another's next one.
template <class Body>
plait_status guard(const char* operation, plait_group* group, const Body& body) noexcept {
  const uint64_t calls = calls_on(group);
  const plait_status status = guard(operation, body);
  if (status != PLAIT_OK && calls_on(group) == calls) plait_group_skip_call(group);
  return status;
}

}  // namespace plait::ops
