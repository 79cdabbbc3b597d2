#include "check/array.h"

#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "core/dtype.h"

namespace plait::check {

Array::Array(plait_dtype dtype, std::vector<int64_t> shape)
    : dtype_(dtype),
      shape_(std::move(shape)),
      bytes_(count() * core::size_of(dtype), std::byte{0xff}) {}

Array::Array(plait_dtype dtype, std::vector<int64_t> shape, Random& random, double deviation)
    : Array(dtype, std::move(shape)) {
  std::normal_distribution<float> normal;
  for (int64_t i = 0, end = count(); i < end; ++i) set(i, deviation * normal(random));
}

int64_t Array::count() const {
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies{});
}

void Array::set(int64_t index, double value) {
  core::with_type(dtype_, [&]<class T>() {
    const T stored = core::from_float<T>(static_cast<float>(value));
    std::memcpy(&bytes_[index * sizeof stored], &stored, sizeof stored);
  });
}

Values Array::values() const {
  Values result(count());
  core::with_type(dtype_, [&]<class T>() {
    for (size_t i = 0; i < result.size(); ++i) {
      T stored;
      std::memcpy(&stored, &bytes_[i * sizeof stored], sizeof stored);
      result[i] = core::to_float(stored);
    }
  });
  return result;
}

Array Array::slice(int64_t first, int64_t count) const {
  std::vector<int64_t> shape = shape_;
  shape[0] = count;
  Array part(dtype_, shape);
  const auto start = bytes_.begin() + first * std::ssize(bytes_) / shape_[0];
  part.bytes_.assign(start, start + std::ssize(part.bytes_));
  return part;
}

}  // namespace plait::check
