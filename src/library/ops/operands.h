// Checks a call's tensors and context, and then runs it on the back end of their device.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/calls.h"
#include "core/executor.h"
#include "core/memory.h"
#include "ops/guard.h"
#include "ops/structs.h"
#include "tuning/key.h"

namespace plait::ops {

using core::Backend;
using core::require;
using core::Shape;
using core::View;

// The types that an operand may have.
class Dtypes {
 public:
  constexpr Dtypes(std::initializer_list<plait_dtype> dtypes) {
    for (const plait_dtype dtype : dtypes) bits_ |= 1U << dtype;
  }
  [[nodiscard]] bool has(plait_dtype dtype) const { return (bits_ >> dtype & 1) != 0; }

 private:
  uint32_t bits_ = 0;
};
inline constexpr Dtypes kStorageTypes = {PLAIT_FP32, PLAIT_FP16, PLAIT_BF16};

void require_dtype(const char* name, plait_dtype dtype, Dtypes allowed = kStorageTypes);

// One that this machine has.
core::Device device_of(const char* name, plait_device kind, int32_t index);

// The caller asks for this output to be made, by `context.results`.
bool is_request(const plait_tensor* tensor);

// While this is set, the thread's calls run on its executor, whichever their contexts name.
struct StandIn {
  core::Executor executor;
  std::function<void(bool is_working)>
      note_work;  // when a call's checks have passed, and at its end
};
inline thread_local const StandIn* stand_in = nullptr;

// What an operand must be. `because` is the operand from which that follows, for the message.
struct Expected {
  Shape shape;
  const View& because;
  plait_dtype dtype = PLAIT_NO_DTYPE;  // any
};

// An operator names each operand here, once. Each is checked by itself and against those before it:
// all share one device, and no output overlaps anything. Failures throw core::Error.
class Operands {
 public:
  explicit Operands(const plait_context* callers);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;
  ~Operands();

  View input(const char* name, const plait_tensor* tensor, Dtypes allowed = kStorageTypes);
  View input(const char* name, const plait_tensor* tensor, const Expected& expected);
  // Absent if `tensor` is null.
  View optional(const char* name, const plait_tensor* tensor, const Expected& expected) {
    return tensor == nullptr ? View{} : input(name, tensor, expected);
  }
  // An input that the kernels can read in panels. Any other in panels is copied out of them.
  View weights(const char* name, const plait_tensor* tensor, Dtypes allowed = kStorageTypes);

  // It may be exactly `in_place`, if that is given.
  View output(const char* name, const plait_tensor* tensor, const Expected& expected,
              const View& in_place = {}, Dtypes allowed = kStorageTypes);
  // Where the gradient of `of` goes. Absent if it is not wanted.
  View gradient(const char* name, const plait_tensor* tensor, const View& of);

  // Takes the tuning file's plan for an mHC operator on `streams`.
  void use_tuning(tuning::Op op, const View& streams);

  // Ends the checks. Returns false if the caller wanted nothing more.
  [[nodiscard]] bool proceed() const;

  template <class Entry, class... Calls>
  void launch(Entry Backend::* entry, const Calls&... calls) const {
    const Entry function = backend().*entry;
    require(function != nullptr, first_name_, " is on device ", device_,
            ", where this operator has no kernel");
    if (proceed()) function(calls..., context);
  }

  [[nodiscard]] const Backend& backend() const;

  const plait_context given;  // all zeros if the caller passed none
  core::Context context;

 private:
  struct Operand {
    View view;
    bool is_output;
  };

  View add(const View& view, bool is_output, const View& in_place = {});
  View make(const char* name, const plait_tensor* request, const Expected& expected) const;

  std::array<std::optional<Operand>, 28> operands_;
  size_t count_ = 0;
  const char* first_name_ = nullptr;
  core::Device device_;
  std::vector<core::Buffer> unpacked_;
};

// An entry point of the C interface. It turns a failure of `body` into a status.
template <class Body, class... Arguments>
plait_status run_operator(const char* name, const plait_context* context, const Body& body,
                          Arguments... arguments) {
  return guard(name, [&] {
    Operands operands(context);
    body(operands, arguments...);
  });
}

}  // namespace plait::ops
