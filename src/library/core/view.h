// A strided view of memory whose extents are known to be sound.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/dtype.h"
#include "core/range.h"
#include "core/shape.h"

namespace plait::core {

struct Device {
  plait_device kind = PLAIT_CPU;
  int32_t index = 0;

  bool operator==(const Device&) const = default;
  friend std::ostream& operator<<(std::ostream& stream, Device device) {
    return device.kind == PLAIT_CPU ? stream << "cpu" : stream << "cuda:" << device.index;
  }
};

struct View {
  const char* name = nullptr;  // the argument's, for messages
  std::byte* data = nullptr;
  plait_dtype dtype = PLAIT_NO_DTYPE;  // until set, an optional argument that was left out
  Shape shape;
  Shape strides;  // in elements
  Device device = {};
  // Of prepared weights: see plait_tensor. Only `part` and the matmul know of panels.
  int64_t panel_stride = 0;
  int64_t panel_offset = 0;  // the first column's place in its panel

  explicit operator bool() const { return dtype != PLAIT_NO_DTYPE; }
  [[nodiscard]] int rank() const { return shape.size(); }
  [[nodiscard]] int64_t count() const { return shape.product(); }
  [[nodiscard]] bool is_aligned() const {
    return reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0;
  }

  // The one stride that steps through axes [begin, end) in row-major order, if there is one.
  // Axes that hold a single element between them have stride 1.
  [[nodiscard]] std::optional<int64_t> flat_stride(int begin, int end) const;

  // The same elements, with an axis of size 1 before axis `position`.
  [[nodiscard]] View with_unit_axis(int position) const;

  // The same matrix, with its axes swapped.
  [[nodiscard]] View transposed() const {
    return {name,   data,        dtype, {shape[1], shape[0]}, {strides[1], strides[0]},
            device, panel_stride};
  }

  // Some rows and columns of a matrix.
  [[nodiscard]] View part(Range rows, Range columns) const {
    const int64_t offset = rows.begin * strides[0] + columns.begin * strides[1];
    const Shape sizes = {length(rows), length(columns)};
    return {name,    sizes.product() > 0 ? data + offset * size_of(dtype) : data,
            dtype,   sizes,
            strides, device};
  }

  // Some of the last axis, unless the view is absent.
  [[nodiscard]] View part(Range columns) const {
    View some = *this;
    if (!*this) return some;
    some.shape[-1] = length(columns);
    if (some.count() == 0) return some;
    some.data += columns.begin * strides[-1] * size_of(dtype);
    if (panel_stride == 0) return some;
    const int64_t column = panel_offset + columns.begin;
    some.data +=
        column / PLAIT_PANEL_COLUMNS * (panel_stride - PLAIT_PANEL_COLUMNS) * size_of(dtype);
    some.panel_offset = column % PLAIT_PANEL_COLUMNS;
    return some;
  }

  // What is left at `index`, in row-major order over the first `axes` axes.
  [[nodiscard]] View item(int64_t index, int axes = 1) const {
    return {name, locate(index, axes), dtype, shape.from(axes), strides.from(axes), device};
  }

  // Where element `index`, in row-major order over the first `axes` axes, starts.
  [[nodiscard]] std::byte* locate(int64_t index, int axes) const;
};

// A row-major view, whose rows start `row_stride` elements apart where that is given.
View dense_view(void* data, plait_dtype dtype, const Shape& shape, int64_t row_stride = 0);

}  // namespace plait::core
