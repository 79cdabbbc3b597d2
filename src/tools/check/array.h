// A dense array that owns its memory, on the device that is being checked, and shows its values as
// doubles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "check/memory.h"
#include "check/reference_mhc.h"
#include "plait/plait.hpp"

namespace plait::check {

using reference::Values;
using Random = std::mt19937;

class Array {
 public:
  // Full of NaN, so that an element that an operator forgets cannot pass.
  Array(plait_dtype dtype, std::vector<int64_t> shape);
  // Bell-shaped, and the same on every machine, which the standard's distributions are not.
  Array(plait_dtype dtype, std::vector<int64_t> shape, Random& random, double deviation = 1);

  [[nodiscard]] plait_dtype dtype() const { return dtype_; }
  [[nodiscard]] const std::vector<int64_t>& shape() const { return shape_; }
  [[nodiscard]] int64_t count() const;
  operator Tensor() const { return view(shape_); }
  // The same memory from element `first` on, as an array of another shape.
  [[nodiscard]] Tensor view(const std::vector<int64_t>& shape, int64_t first = 0) const;

  void set(int64_t index, float value);
  [[nodiscard]] Values values() const;
  // Items [first, first + count) of the first axis.
  [[nodiscard]] Array slice(int64_t first, int64_t count = 1) const;
  [[nodiscard]] Values at(int64_t token) const { return slice(token).values(); }

  // The same bits.
  bool operator==(const Array&) const = default;

 private:
  plait_dtype dtype_;
  std::vector<int64_t> shape_;
  Memory memory_;
};

using OptionalArray = std::optional<Array>;

inline Array like(const Array& array) { return {array.dtype(), array.shape()}; }

inline Values values_at(const OptionalArray& array, int64_t token) {
  return array ? array->at(token) : Values{};
}

}  // namespace plait::check
