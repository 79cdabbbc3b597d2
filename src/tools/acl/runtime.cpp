// The device, and its contexts, streams and events.
#include <utility>

#include "acl/state.h"
#include "core/dtype.h"

using namespace plait::acl;

namespace {

void require_device(int32_t index) {
  device();
  if (index == 0) return;
  throw Failure(ACL_ERROR_RT_INVALID_DEVICEID,
                "deviceId is " + std::to_string(index) + "; the only device is 0");
}

void surface(std::optional<Failure>& pending) {
  device().synchronize();
  if (const auto failure = std::exchange(pending, std::nullopt)) throw Failure(*failure);
}

}  // namespace

float aclFloat16ToFloat(aclFloat16 value) { return to_float(plait::core::Half{value}); }
aclFloat16 aclFloatToFloat16(float value) {
  return plait::core::from_float<plait::core::Half>(value).bits;
}

aclError aclInit(const char* /*configPath*/) { return ACL_SUCCESS; }
aclError aclFinalize() { return ACL_SUCCESS; }

aclError aclrtSetDevice(int32_t deviceId) {
  return guard(__func__, [&] { require_device(deviceId); });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return guard(__func__, [&] {
    require(deviceId != nullptr, "deviceId is null");
    *deviceId = 0;
  });
}

aclError aclrtGetRunMode(aclrtRunMode* runMode) {
  return guard(__func__, [&] {
    require(runMode != nullptr, "runMode is null");
    *runMode = ACL_HOST;
  });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return guard(__func__, [&] { require_device(deviceId); });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return guard(__func__, [&] {
    require(count != nullptr, "count is null");
    *count = 1;
  });
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  guard(__func__, [&] { name = device().kind() == PLAIT_CPU ? "PlaitCPU" : "PlaitCUDA"; });
  return name;
}

aclError aclrtSynchronizeDevice() {
  return with_state(__func__, [](State& runtime) {
    for (auto& [handle, pending] : runtime.streams) surface(pending);
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return with_state(__func__, [&](State& runtime) {
    require(context != nullptr, "context is null");
    require_device(deviceId);
    *context = *runtime.contexts.insert(runtime.new_handle()).first;
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return with_state(__func__,
                    [&](State& runtime) { find_handle(runtime.contexts, "context", context); });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return with_state(__func__, [&](State& runtime) {
    runtime.contexts.erase(find_handle(runtime.contexts, "context", context));
  });
}

aclError aclrtCreateStream(aclrtStream* stream) {
  return with_state(__func__, [&](State& runtime) {
    require(stream != nullptr, "stream is null");
    *stream = runtime.streams.try_emplace(runtime.new_handle()).first->first;
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return with_state(__func__, [&](State& runtime) {
    require(stream != nullptr, "stream is null, and the default stream cannot be destroyed");
    // A failure that nobody asked about must not vanish with its stream.
    surface(runtime.streams.extract(find_handle(runtime.streams, "stream", stream)).mapped());
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return with_state(__func__, [&](State& runtime) {
    surface(find_handle(runtime.streams, "stream", stream)->second);
  });
}

// All streams' work runs in the order of the calls, so there is nothing to wait for.
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return with_state(__func__, [&](State& runtime) {
    find_handle(runtime.streams, "stream", stream);
    find_handle(runtime.events, "event", event);
  });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  return with_state(__func__, [&](State& runtime) {
    require(event != nullptr, "event is null");
    *event = runtime.events.try_emplace(runtime.new_handle()).first->first;
  });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return with_state(__func__, [&](State& runtime) {
    find_handle(runtime.streams, "stream", stream);
    find_handle(runtime.events, "event", event)->second = device().mark();
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return with_state(__func__, [&](State& runtime) {
    find_handle(runtime.events, "event", event);
    device().synchronize();
  });
}

aclError aclrtEventElapsedTime(float* ms, aclrtEvent startEvent, aclrtEvent endEvent) {
  return with_state(__func__, [&](State& runtime) {
    require(ms != nullptr, "ms is null");
    const auto time_of = [&](const char* name, aclrtEvent event) {
      const auto& time = find_handle(runtime.events, name, event)->second;
      require(time != nullptr, name, " is ", event, ", which was never recorded");
      return time;
    };
    const auto start = time_of("startEvent", startEvent);
    *ms = device().milliseconds_between(start, time_of("endEvent", endEvent));
  });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return with_state(__func__, [&](State& runtime) {
    runtime.events.erase(find_handle(runtime.events, "event", event));
  });
}
