// One call from Python into the C interface. It borrows the arguments, and makes the results that
// the library asks for, so no shape is worked out here.
#pragma once

#include <array>
#include <exception>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "groups.h"

namespace plait::python {

// Where a named operand is in a Python call: among its arguments, its results, both or neither.
struct Slot {
  std::string name;
  int argument = -1;
  bool is_optional = false;
  int result = -1;
  int flag = -1;  // the argument `return_<name>`, which says whether that result is wanted
  bool may_be_prepared = false;
  bool is_in_panels = false;
};

// A Python function's parameters and results, matched once to a C function's by their names.
struct Signature {
  using Parameters = std::vector<std::pair<std::string, bool>>;  // each name, and if it may be None

  // With `takes_panels`, a product's weights are always the panels of a prepared matrix.
  Signature(const char* operand_names, const Parameters& parameters,
            const std::vector<std::string>& result_names, bool takes_panels);

  std::vector<Slot> operands;  // the C function's tensors and numbers, in its order
  Slot fn{"fn"}, scale{"scale"}, base{"base"}, variant{"variant"}, saved{"saved"};
  Slot norm_weight{"norm_weight"}, norm_eps{"norm_eps"}, grad_norm_weight{"grad_norm_weight"};
  Slot grad_fn{"grad_fn"}, grad_scale{"grad_scale"}, grad_base{"grad_base"};
  Slot group{"group"}, plan{"plan"}, out_dtype{"out_dtype"}, layout{"layout"};
  Slot wanted{"wanted"};  // a bool for each result
  size_t results;
};

class Call {
 public:
  Call(const Frontend& frontend, const Signature& signature, const nb::args& arguments)
      : frontend_(frontend), signature_(signature), arguments_(arguments) {}

  // Returns a tuple of the results, or the only one.
  template <class... Parameters>
  nb::object run(plait_status (*function)(Parameters...)) {
    // Braces fix the order, in which the operands' slots are used up.
    const std::tuple<Parameters...> values{take(std::type_identity<Parameters>{})...};
    // The others release the GIL once their results are made. These may wait even if refused.
    if (group_) {
      count_group_call();
      is_counted_ = true;
      released_.emplace();
    }
    return finish(std::apply(function, values));
  }

  // After a failure. Compiled graphs and backward passes go round the Python code that does this.
  void skip_if_uncounted() const;

 private:
  static constexpr size_t kMostArrays = 24;
  template <class T>
  using As = std::type_identity<T>;

  // A result for the library to ask for.
  struct Request : plait_tensor {
    int result;
  };

  const plait_tensor* take(As<const plait_tensor*> /*type*/) { return tensor(next_operand()); }
  // One that is left out is 0.
  template <class Number>
  Number take(As<Number> /*type*/) {
    const nb::handle value = value_of(next_operand());
    using Read = std::conditional_t<std::is_enum_v<Number>, int32_t, Number>;
    return static_cast<Number>(value.is_none() ? 0 : nb::cast<Read>(value));
  }
  const plait_variant* take(As<const plait_variant*> type);
  const plait_mhc_params* take(As<const plait_mhc_params*> type);
  const plait_mhc_param_grads* take(As<const plait_mhc_param_grads*> type);
  const plait_linear_options* take(As<const plait_linear_options*> type);
  plait_group* take(As<plait_group*> type);
  const plait_context* take(As<const plait_context*> type);

  const Slot& next_operand() { return signature_.operands.at(operands_taken_++); }
  [[nodiscard]] nb::handle value_of(const Slot& slot) const;
  const plait_tensor* tensor(const Slot& slot);
  const plait_tensor* borrow(const Slot& slot, Access access);
  const plait_tensor* output(const Slot& slot);
  nb::object finish(plait_status status);

  static void* make(void* state, const plait_tensor* request, const plait_tensor* wanted);
  static int32_t checked(void* state);

  const Frontend& frontend_;
  const Signature& signature_;
  const nb::args& arguments_;
  size_t operands_taken_ = 0;
  std::array<Borrowed, kMostArrays> borrowed_;
  size_t borrowed_count_ = 0;
  std::array<Request, kMostArrays> requests_;
  std::array<nb::object, kMostArrays> results_;
  std::exception_ptr failure_to_make_;

  plait_variant variant_;
  double norm_eps_;
  plait_mhc_params params_;
  plait_mhc_param_grads param_grads_;
  plait_linear_options linear_options_;
  std::shared_ptr<Group> group_;
  bool is_counted_ = false;
  plait_plan plan_;
  plait_results maker_;
  Placement placement_;
  std::optional<WithoutGil> released_;
};

}  // namespace plait::python
