#include "check/array.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "core/dtype.h"

namespace plait::check {

Array::Array(plait_dtype dtype, std::vector<int64_t> shape)
    : dtype_(dtype),
      shape_(std::move(shape)),
      memory_(Memory::Bytes(count() * core::size_of(dtype), std::byte{0xff})) {}

Array::Array(plait_dtype dtype, std::vector<int64_t> shape, Random& random, double deviation)
    : Array(dtype, std::move(shape)) {
  for (int64_t i = 0, end = count(); i < end; ++i) {
    int64_t sum = 0;  // of three even draws, whose deviation is 2^31
    for (int draw = 0; draw < 3; ++draw) sum += static_cast<int32_t>(random());
    set(i, static_cast<float>(static_cast<double>(sum) * 0x1p-31 * deviation));
  }
}

int64_t Array::count() const {
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies{});
}

Tensor Array::view(const std::vector<int64_t>& shape, int64_t first) const {
  Tensor tensor(memory_.address() + first * core::size_of(dtype_), dtype_, shape);
  tensor.device = device_in_use->kind();
  return tensor;
}

void Array::set(int64_t index, float value) {
  core::with_type(dtype_, [&]<class T>() {
    const T stored = core::from_float<T>(value);
    memory_.write(index * int64_t{sizeof stored}, &stored, sizeof stored);
  });
}

Values Array::values() const {
  Values result(count());
  const Memory::Bytes bytes = memory_.read();
  core::with_type(dtype_, [&]<class T>() {
    for (size_t i = 0; i < result.size(); ++i) {
      T stored;
      std::memcpy(&stored, &bytes[i * sizeof stored], sizeof stored);
      result[i] = core::to_float(stored);
    }
  });
  return result;
}

Array Array::slice(int64_t first, int64_t count) const {
  std::vector<int64_t> shape = shape_;
  shape[0] = count;
  Array part(dtype_, shape);
  part.memory_ = Memory(memory_.read(first * memory_.size() / shape_[0], part.memory_.size()));
  return part;
}

}  // namespace plait::check
