// Checks that every operator makes of its tensors and context. Each throws core::Error.
#pragma once

#include <initializer_list>

#include "core/backend.h"
#include "core/error.h"
#include "core/view.h"
#include "tuning/key.h"

namespace plait::ops {

// A struct that has grown names the size of its first layout.
template <class Struct>
void require_struct(const char* name, const Struct* value, size_t first_size = sizeof(Struct)) {
  core::require(value != nullptr, name, " is missing");
  core::require(value->struct_size >= first_size, name, ".struct_size is ", value->struct_size,
                "; expected ", sizeof(Struct));
}

void require_dtype(const char* name, plait_dtype dtype);

// One that this machine has.
core::Device device_of(const char* name, plait_device kind, int32_t index);

// A tensor whose type, device, sizes and strides are sound.
core::View view_of(const char* name, const plait_tensor* tensor);

// The same, and of a given shape. `because` names the view that the shape follows from.
core::View view_of(const char* name, const plait_tensor* tensor, const core::Shape& shape,
                   const core::View& because);

// An output, which must also have a given type, and give each element memory of its own.
core::View output_of(const char* name, const plait_tensor* tensor, const core::Shape& shape,
                     plait_dtype dtype, const core::View& because);

// Where the gradient of `input` goes. Absent if `tensor` is null.
core::View gradient_of(const char* name, const plait_tensor* tensor, const core::View& input);

// A gradient that comes in, of a given shape and type.
core::View incoming_of(const char* name, const plait_tensor* tensor, const core::Shape& shape,
                       plait_dtype dtype, const core::View& because);

using Views = std::initializer_list<const core::View*>;

// The back end of the device that all the views must share. No output may overlap an input or
// another output, except that the first output may be exactly `in_place`.
const core::Backend& backend_for(Views outputs, Views inputs, const core::View* in_place = nullptr);

// In today's layout: a field that the caller's struct lacks is zero.
plait_context fields_of(const plait_context* context);

core::Context context_of(const plait_context* context);

// The same, with the tuning file's plan for an mHC operator on `streams`.
core::Context context_of(const plait_context* context, tuning::Op op, const core::View& streams);

}  // namespace plait::ops
