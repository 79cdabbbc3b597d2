// Failures travel as exceptions inside the library, and become a status at the C boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "plait/plait.h"

namespace plait::core {

class Error : public std::runtime_error {
 public:
  Error(plait_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] plait_status status() const { return status_; }

 private:
  plait_status status_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(plait_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(PLAIT_INVALID_VALUE, parts...);
  }
}

}  // namespace plait::core
