#include "ops/guard.h"

#include <array>
#include <cstdio>

namespace {

// Fixed in size, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error;

}  // namespace

plait_status plait::ops::report(plait_status status, const char* operation,
                                const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", operation, message);
  return status;
}

const char* plait_last_error() { return last_error.data(); }

plait_status plait_set_error(plait_status status, const char* operation, const char* message) {
  return plait::ops::report(status, operation != nullptr ? operation : "",
                            message != nullptr ? message : "");
}
