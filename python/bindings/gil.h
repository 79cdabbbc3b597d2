// Giving up the GIL for a call, and taking it back.
//
// Once Python is ending, it kills any other thread that asks for the GIL, and C++ frames turn that
// into an abort. So a daemon thread that is still inside a call then waits for the process to end.
#pragma once

#include <nanobind/nanobind.h>

namespace plait::python {

class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
};

// For the library's callbacks, which come on the calling thread. It may have the GIL already.
class WithGil {
 public:
  WithGil();
  ~WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  bool was_released_;
};

// Just before Python ends. From here on, no other thread gets the GIL back.
void stop_other_threads();

}  // namespace plait::python
