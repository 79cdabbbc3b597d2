// The boundary that no exception crosses.
#pragma once

#include <new>

#include "core/error.h"

namespace plait::ops {

// Keeps "operation: message" for plait_last_error, and returns `status`.
plait_status report(plait_status status, const char* operation, const char* message) noexcept;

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

}  // namespace plait::ops
