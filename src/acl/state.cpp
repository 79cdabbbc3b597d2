#include "acl/state.h"

#include <cstdio>
#include <new>

namespace plait::acl {
namespace {

thread_local std::string recent_message;

}  // namespace

// Never destroyed, as programs free their memory from static destructors.
State& state() {
  static auto* const kState = new State;
  return *kState;
}

void require_room(const char* name, const void* pointer, size_t bytes) {
  require(pointer != nullptr || bytes == 0, name, " is null");
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const std::scoped_lock lock(state().mutex);
  const auto after = state().allocations.upper_bound(address);
  if (after == state().allocations.begin()) return;
  const auto [start, size] = *std::prev(after);
  if (address >= start + size) return;
  require(bytes <= start + size - address, name, " has room for ", start + size - address,
          " bytes, but the call needs ", bytes);
}

Failure current_failure(const char* function) {
  const std::string prefix = std::string(function) + ": ";
  try {
    throw;
  } catch (const Failure& failure) {
    return {failure.code, prefix + failure.what()};
  } catch (const std::bad_alloc&) {
    return {ACL_ERROR_BAD_ALLOC, prefix + "out of memory"};
  } catch (const std::exception& error) {
    return {ACL_ERROR_FAILURE, prefix + error.what()};
  }
}

aclError report(const Failure& failure) {
  recent_message = failure.what();
  std::fprintf(stderr, "plait: %s\n", failure.what());
  return failure.code;
}

}  // namespace plait::acl

const char* aclGetRecentErrMsg() {
  const std::string& message = plait::acl::recent_message;
  return message.empty() ? nullptr : message.c_str();
}
