// A file descriptor that closes itself, and the failure of a system call.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace plait::core {

inline void check_system(bool has_succeeded, const char* doing) {
  if (has_succeeded) return;
  const std::error_code error(errno, std::system_category());
  fail(error.value() == ENOMEM ? PLAIT_OUT_OF_MEMORY : PLAIT_RUNTIME_ERROR, "failed while ", doing,
       ": ", error.message());
}

class Descriptor {
 public:
  Descriptor(int number, const char* doing) : number_(number) { check_system(number >= 0, doing); }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  operator int() const { return number_; }

 private:
  int number_;
};

}  // namespace plait::core
