// A short list of extents or strides that lives on the stack.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "plait/plait.h"

namespace plait::core {

class Shape {
 public:
  // Room for the axes that operators add to their arguments' own.
  static constexpr int kCapacity = PLAIT_MAX_RANK + 2;

  Shape() = default;
  Shape(const int64_t* values, int count) : size_(count) {
    std::copy_n(values, count, values_.begin());
  }
  Shape(std::initializer_list<int64_t> values)
      : Shape(values.begin(), static_cast<int>(values.size())) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return begin() + size_; }

  // As in Python, a negative index counts from the end.
  int64_t operator[](int index) const { return values_[index < 0 ? index + size_ : index]; }
  int64_t& operator[](int index) { return values_[index < 0 ? index + size_ : index]; }

  [[nodiscard]] Shape first(int count) const { return {begin(), count}; }
  [[nodiscard]] Shape from(int index) const { return {begin() + index, size_ - index}; }
  void push_back(int64_t value) { values_[size_++] = value; }

  [[nodiscard]] int64_t product() const {
    int64_t result = 1;
    for (const int64_t value : *this) result *= value;
    return result;
  }

  friend Shape operator+(Shape front, const Shape& back) {
    for (const int64_t value : back) front.push_back(value);
    return front;
  }
  friend bool operator==(const Shape& a, const Shape& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    stream << '[';
    for (int i = 0; i < shape.size_; ++i) stream << (i > 0 ? ", " : "") << shape[i];
    return stream << ']';
  }

 private:
  std::array<int64_t, kCapacity> values_{};
  int size_ = 0;
};

}  // namespace plait::core
