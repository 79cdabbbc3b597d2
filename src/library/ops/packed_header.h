// The memory of a weight from plait_prepare_linear starts with this header, which says what was
// packed. So a binding can carry such a weight as a plain array of bytes.
#pragma once

#include "ops/operands.h"

namespace plait::ops {

struct alignas(core::kCacheLine) PackedHeader {
  static constexpr uint64_t kMark = 0x6b63617074696c70;

  struct Array {
    plait_dtype dtype = PLAIT_NO_DTYPE;
    int32_t rank = 0;
    int64_t shape[3] = {};

    static Array of(const View& view) {
      Array array = {view.dtype, view.rank()};
      std::copy_n(view.shape.begin(), view.rank(), array.shape);
      return array;
    }
    // It has no data.
    [[nodiscard]] View view(const char* name) const {
      if (dtype == PLAIT_NO_DTYPE) return {};
      View described = core::dense_view(nullptr, dtype, {shape, rank});
      described.name = name;
      return described;
    }
  };

  uint64_t mark = kMark;
  int64_t bytes;  // with the header's
  Array weight, scales;
  plait_linear_options options;
};

inline bool is_packed(const plait_tensor* weight) {
  return weight != nullptr && weight->struct_size == sizeof *weight &&
         weight->panel_stride == PLAIT_PACKED;
}

// Of a tensor that `is_packed`. The packed matrices follow it.
inline const PackedHeader& header_of(Operands& operands, const char* name, plait_tensor tensor) {
  tensor.panel_stride = 0;
  const View bytes = operands.input(name, &tensor, {PLAIT_UINT8});
  const auto* const header = reinterpret_cast<const PackedHeader*>(bytes.data);
  require(bytes.device.kind == PLAIT_CPU && bytes.rank() == 1 && bytes.strides[0] == 1 &&
              bytes.count() >= int64_t{sizeof(PackedHeader)} &&
              reinterpret_cast<uintptr_t>(bytes.data) % alignof(PackedHeader) == 0 &&
              header->mark == PackedHeader::kMark && header->bytes == bytes.count(),
          name, ".panel_stride is ", PLAIT_PACKED, ", but it has shape ", bytes.shape,
          " and is not as plait_prepare_linear made it");
  return *header;
}

}  // namespace plait::ops
