#include "call.h"

#include <nanobind/stl/array.h>

#include <sstream>

#include "variant.h"

namespace plait::python {
namespace {

// Turns the array [panel, K, column], which `Snapshot.to_dlpack` made, back into its matrix.
// The bytes of a packed weight only need their mark.
void join_panels(const char* name, plait_tensor& view) {
  if (view.rank == 1 && view.dtype == PLAIT_UINT8) {
    view.panel_stride = PLAIT_PACKED;
    return;
  }
  if (view.rank != 3 || view.shape[2] != PLAIT_PANEL_COLUMNS) {
    refuse("{} has shape {}; expected the panels of a prepared matrix", name,
           nb::list(to_tuple({view.shape, std::min(view.rank, PLAIT_MAX_RANK)})));
  }
  view.rank = 2;
  view.panel_stride = std::exchange(view.strides[0], view.strides[1]);
  view.strides[1] = view.strides[2];
  view.shape[1] = std::exchange(view.shape[0], view.shape[1]) * PLAIT_PANEL_COLUMNS;
}

}  // namespace

Signature::Signature(const char* operand_names, const Parameters& parameters,
                     const std::vector<std::string>& result_names, bool takes_panels)
    : results(result_names.size()) {
  const auto find = [&](const std::string& name) {
    Slot slot = {name};
    for (int index = 0; index < std::ssize(parameters); ++index) {
      const auto& [parameter, is_optional] = parameters[index];
      if (parameter == name) slot = {name, index, is_optional};
      if (parameter == "return_" + name) slot.flag = index;
    }
    for (int index = 0; index < std::ssize(result_names); ++index) {
      if (result_names[index] == name) slot.result = index;
    }
    return slot;
  };
  std::istringstream names(operand_names);
  for (std::string name; names >> name;) operands.push_back(find(name));
  const char* const weights = find("experts").argument >= 0  ? "weights"
                              : find("scales").argument >= 0 ? "weight"
                                                             : "b";
  for (Slot& slot : operands) {
    slot.may_be_prepared = slot.name == weights;
    slot.is_in_panels = slot.may_be_prepared && takes_panels;
  }
  for (Slot* const slot :
       {&fn, &scale, &base, &norm_weight, &norm_eps, &saved, &variant, &grad_fn, &grad_scale,
        &grad_base, &grad_norm_weight, &group, &plan, &out_dtype, &layout, &wanted}) {
    *slot = find(slot->name);
    slot->is_optional = true;  // the library knows which of them a variant needs
  }
  fn.may_be_prepared = true;
}

// Arguments that were left off the end are None.
nb::handle Call::value_of(const Slot& slot) const {
  const bool is_given = slot.argument >= 0 && std::cmp_less(slot.argument, arguments_.size());
  return is_given ? arguments_[slot.argument] : nb::handle(Py_None);
}

const plait_tensor* Call::borrow(const Slot& slot, Access access) {
  const nb::handle array = value_of(slot);
  Borrowed& borrowed = borrowed_.at(borrowed_count_++);
  if (slot.may_be_prepared && nb::isinstance<Prepared>(array)) {
    borrowed = {nb::cast<const Prepared&>(array).tensor(), nb::borrow(array)};
  } else {
    borrowed = frontend_.borrow(slot.name.c_str(), array, access);
    if (slot.is_in_panels) join_panels(slot.name.c_str(), borrowed.tensor);
  }
  return &borrowed.tensor;
}

const plait_tensor* Call::tensor(const Slot& slot) {
  if (slot.result >= 0) return output(slot);
  if (slot.argument < 0 || (slot.is_optional && value_of(slot).is_none())) return nullptr;
  return borrow(slot, Access::kRead);
}

const plait_tensor* Call::output(const Slot& slot) {
  const nb::handle wanted = value_of(signature_.wanted);
  if (!wanted.is_none() && !nb::cast<bool>(wanted[slot.result])) return nullptr;
  if (slot.flag >= 0 && !nb::cast<bool>(arguments_[slot.flag])) return nullptr;
  const nb::handle out_dtype = value_of(signature_.out_dtype);
  const auto dtype =
      static_cast<plait_dtype>(out_dtype.is_none() ? 0 : nb::cast<int32_t>(out_dtype));
  if (value_of(slot).is_none()) {
    Request& request = requests_.at(slot.result);
    request = {{sizeof(plait_tensor), nullptr, dtype, PLAIT_CPU, 0, PLAIT_TO_BE_MADE, {}, {}, 0},
               slot.result};
    return &request;
  }
  const plait_tensor* const out = borrow(slot, Access::kWrite);
  if (dtype != PLAIT_NO_DTYPE && dtype != out->dtype) {
    const nb::str format("out has dtype {}, but out_dtype is {}");
    throw nb::type_error(format.format(core::name_of(out->dtype), core::name_of(dtype)).c_str());
  }
  results_.at(slot.result) = nb::borrow(value_of(slot));
  return out;
}

const plait_variant* Call::take(As<const plait_variant*> /*type*/) {
  variant_ = variant_from(nb::cast<VariantFields>(value_of(signature_.variant)));
  return &variant_;
}

const plait_mhc_params* Call::take(As<const plait_mhc_params*> /*type*/) {
  const nb::handle norm_eps = value_of(signature_.norm_eps);
  if (!norm_eps.is_none()) norm_eps_ = nb::cast<double>(norm_eps);
  params_ = {sizeof params_,
             tensor(signature_.fn),
             tensor(signature_.scale),
             tensor(signature_.base),
             take(As<const plait_variant*>{}),
             tensor(signature_.norm_weight),
             norm_eps.is_none() ? nullptr : &norm_eps_,
             tensor(signature_.saved)};
  return &params_;
}

const plait_mhc_param_grads* Call::take(As<const plait_mhc_param_grads*> /*type*/) {
  param_grads_ = {sizeof param_grads_, tensor(signature_.grad_fn), tensor(signature_.grad_scale),
                  tensor(signature_.grad_base), tensor(signature_.grad_norm_weight)};
  return &param_grads_;
}

const plait_linear_options* Call::take(As<const plait_linear_options*> /*type*/) {
  const auto sizes = nb::cast<std::array<int64_t, 4>>(value_of(signature_.layout));
  linear_options_ = {sizeof linear_options_, sizes[0], sizes[1], sizes[2], sizes[3]};
  return &linear_options_;
}

plait_group* Call::take(As<plait_group*> /*type*/) {
  const auto knobs = nb::cast<std::array<int64_t, 3>>(value_of(signature_.plan));
  plan_ = {sizeof plan_, knobs[0], knobs[1], knobs[2]};
  placement_.context.plan = &plan_;
  group_ = group_of(nb::cast<int64_t>(value_of(signature_.group)));
  return group_->get();
}

// On the first array's device. The library refuses any other that differs.
const plait_context* Call::take(As<const plait_context*> /*type*/) {
  const plait_tensor& first = borrowed_[0].tensor;
  if (borrowed_count_ > 0) placement_.device = {first.device, first.device_index};
  frontend_.place(placement_);
  maker_ = {sizeof maker_, make, checked, this};
  placement_.context.results = &maker_;
  return &placement_.context;
}

void* Call::make(void* state, const plait_tensor* request, const plait_tensor* wanted) {
  auto& call = *static_cast<Call*>(state);
  const WithGil held;
  try {
    nb::object& array = call.results_.at(static_cast<const Request*>(request)->result);
    const Shape shape(wanted->shape, wanted->rank);
    array = call.frontend_.empty(shape, wanted->dtype, call.placement_.device);
    void* const data = call.frontend_.borrow("result", array, Access::kNew).tensor.data;
    if (wanted->device == PLAIT_CPU)
      plait_advise_huge_pages(data, shape.product() * core::size_of(wanted->dtype));
    return data;
  } catch (...) {
    call.failure_to_make_ = std::current_exception();
    return nullptr;
  }
}

int32_t Call::checked(void* state) {
  auto& call = *static_cast<Call*>(state);
  if (call.frontend_.only_checks()) return 1;
  if (!call.released_) call.released_.emplace();
  return 0;
}

void Call::skip_if_uncounted() const {
  int64_t number = 0;
  if (!is_counted_ && !frontend_.only_checks() && nb::try_cast(value_of(signature_.group), number))
    skip_group_call(number);
}

nb::object Call::finish(plait_status status) {
  released_.reset();
  if (failure_to_make_) std::rethrow_exception(failure_to_make_);
  if (status != PLAIT_OK) {
    const Error error(status);
    raise_interruption();
    throw Error(error);
  }
  const auto result = [&](size_t index) { return results_[index] ? results_[index] : nb::none(); };
  if (signature_.results == 1) return result(0);
  auto all = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(signature_.results)));
  for (size_t index = 0; index < signature_.results; ++index)
    PyTuple_SetItem(all.ptr(), static_cast<Py_ssize_t>(index), result(index).release().ptr());
  return all;
}

}  // namespace plait::python
