// Python knows a group by a number, which torch's schemas and compiler can carry.
#pragma once

#include <memory>

#include "frontend.h"

namespace plait::python {

// Throws if the group is closed. A call holds on to it, should another thread close it meanwhile.
std::shared_ptr<Group> group_of(int64_t number);

// Notes a call that the library will count. Python counts those that never get so far.
void count_group_call();
void skip_group_call(int64_t number);

// After a wait has failed: raises what a signal handler raised during it, if one did.
void raise_interruption();

// Runs a call that may wait for other ranks, without the GIL.
template <class Body>
void interruptibly(const Body& body) {
  try {
    const WithoutGil released;
    body();
  } catch (const Error&) {
    raise_interruption();
    throw;
  }
}

}  // namespace plait::python
