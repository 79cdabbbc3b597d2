#include "core/view.h"

namespace plait::core {

std::optional<int64_t> View::flat_stride(int begin, int end) const {
  int64_t stride = 1;
  int64_t covered = 1;
  for (int axis = end - 1; axis >= begin; --axis) {
    if (shape[axis] <= 1) continue;
    if (covered == 1) {
      stride = strides[axis];
    } else if (strides[axis] != stride * covered) {
      return std::nullopt;
    }
    covered *= shape[axis];
  }
  return stride;
}

View View::with_unit_axis(int position) const {
  if (!*this) return *this;
  return {name,
          data,
          dtype,
          shape.first(position) + Shape{1} + shape.from(position),
          strides.first(position) + Shape{0} + strides.from(position),
          device,
          panel_stride};
}

std::byte* View::locate(int64_t index, int axes) const {
  int64_t offset = 0;
  for (int axis = axes - 1; axis >= 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return data + offset * size_of(dtype);
}

View dense_view(void* data, plait_dtype dtype, const Shape& shape, int64_t row_stride) {
  View view{
      .data = static_cast<std::byte*>(data), .dtype = dtype, .shape = shape, .strides = shape};
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= axis == shape.size() - 1 && row_stride != 0 ? row_stride : shape[axis];
  }
  return view;
}

}  // namespace plait::core
