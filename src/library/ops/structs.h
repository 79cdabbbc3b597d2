// Checks that a caller's struct has the layout that this library was compiled with.
#pragma once

#include "core/error.h"
#include "plait/model.h"

namespace plait::ops {

// Only those below have one, so a new struct cannot be checked until it is named here.
template <class Struct>
constexpr const char* type_name(const Struct*) = delete;

#define PLAIT_NAME_STRUCT(type) \
  constexpr const char* type_name(const type*) { return #type; }
PLAIT_NAME_STRUCT(plait_allocator)
PLAIT_NAME_STRUCT(plait_context)
PLAIT_NAME_STRUCT(plait_cpu_info)
PLAIT_NAME_STRUCT(plait_cuda_info)
PLAIT_NAME_STRUCT(plait_engine)
PLAIT_NAME_STRUCT(plait_executor)
PLAIT_NAME_STRUCT(plait_gpu_info)
PLAIT_NAME_STRUCT(plait_group_info)
PLAIT_NAME_STRUCT(plait_group_options)
PLAIT_NAME_STRUCT(plait_linear_options)
PLAIT_NAME_STRUCT(plait_link_probe)
PLAIT_NAME_STRUCT(plait_listener)
PLAIT_NAME_STRUCT(plait_mhc_param_grads)
PLAIT_NAME_STRUCT(plait_mhc_params)
PLAIT_NAME_STRUCT(plait_model_info)
PLAIT_NAME_STRUCT(plait_model_options)
PLAIT_NAME_STRUCT(plait_model_source)
PLAIT_NAME_STRUCT(plait_plan)
PLAIT_NAME_STRUCT(plait_problem)
PLAIT_NAME_STRUCT(plait_request)
PLAIT_NAME_STRUCT(plait_results)
PLAIT_NAME_STRUCT(plait_simulation)
PLAIT_NAME_STRUCT(plait_tensor)
PLAIT_NAME_STRUCT(plait_tune_options)
PLAIT_NAME_STRUCT(plait_tuning_info)
PLAIT_NAME_STRUCT(plait_variant)
#undef PLAIT_NAME_STRUCT

// Call it before reading any other field, which a smaller struct may not have.
template <class Struct>
void require_struct(const char* name, const Struct* value) {
  core::require(value != nullptr, name, " is missing");
  core::require(value->struct_size == sizeof(Struct), name, ".struct_size is ", value->struct_size,
                "; expected ", sizeof(Struct), ". Set it to sizeof(", type_name(value),
                "), and compile the program again with the headers of Plait " PLAIT_VERSION);
}

}  // namespace plait::ops
