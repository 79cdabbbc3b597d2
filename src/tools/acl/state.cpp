#include "acl/state.h"

#include <strings.h>

#include <cstdio>
#include <cstdlib>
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

const devices::Device& device() {
  static const devices::Device& chosen = []() -> const devices::Device& {
    const char* const setting = std::getenv("PLAIT_ACL_DEVICE");
    const bool is_cpu = setting == nullptr || *setting == '\0' || strcasecmp(setting, "cpu") == 0;
    require(is_cpu || strcasecmp(setting, "cuda") == 0, "PLAIT_ACL_DEVICE is '", setting,
            "'; expected cpu or cuda");
    return devices::device(is_cpu ? PLAIT_CPU : PLAIT_CUDA);
  }();
  return chosen;
}

void require_room(const char* name, const void* pointer, size_t bytes) {
  require(pointer != nullptr || bytes == 0, name, " is null");
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const std::scoped_lock lock(state().mutex);
  const auto after = state().allocations.upper_bound(address);
  if (after == state().allocations.begin()) return;
  const uintptr_t start = std::prev(after)->first;
  const size_t size = std::prev(after)->second.size;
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
