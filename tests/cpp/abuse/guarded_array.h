// An array that touches a page which nothing may read or write.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>

#include "core/dtype.h"
#include "operators.h"

namespace abuse {

using Bytes = std::vector<std::byte>;

class GuardedArray {
 public:
  // Row-major, unless it may draw strides and an alignment.
  GuardedArray(const Operand& operand, Random& random, bool is_odd)
      : tensor(plait_dense(nullptr, operand.dtype, static_cast<int32_t>(operand.shape.size()),
                           operand.shape.data())),
        size_(plait::core::size_of(operand.dtype)) {
    if (is_odd) draw_strides(random, operand.may_be_expanded);
    offsets_ = {0};
    for (int axis = 0; axis < tensor.rank; ++axis) {
      std::vector<int64_t> more;
      for (const int64_t offset : offsets_) {
        for (int64_t k = 0; k < tensor.shape[axis]; ++k)
          more.push_back(offset + k * tensor.strides[axis] * size_);
      }
      offsets_ = std::move(more);
    }
    const auto [low, high] = std::ranges::minmax(offsets_);
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t span = high - low + size_;
    bytes_ = (span / page + 1) * page;
    auto* const start = static_cast<std::byte*>(mmap(
        nullptr, bytes_ + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    pages_.reset(start + page, [=, all = bytes_ + 2 * page](std::byte*) { munmap(start, all); });
    mprotect(pages_.get(), bytes_, PROT_READ | PROT_WRITE);
    const int64_t skew = is_odd && random() % 8 == 0 ? 1 : 0;
    tensor.data = pages_.get() - low + (random() % 4 == 0 ? skew : bytes_ - span - skew);
  }

  void fill(Random& random) const {
    if (!plait::core::is_storage_type(tensor.dtype)) {
      for (const int64_t offset : offsets_) {
        // An expert or none, a flag, or a byte that is a finite code and a moderate scale.
        const auto value = static_cast<int32_t>(
            size_ == 1 && tensor.dtype != PLAIT_BOOL ? 110 + random() % 16 : random() % 2);
        const int32_t stored = tensor.dtype == PLAIT_INT32 ? -value : value;
        std::memcpy(at(offset), &stored, size_);
      }
      return;
    }
    plait::core::with_type(tensor.dtype, [&]<class T>() {
      for (const int64_t offset : offsets_) {
        const T value = plait::core::from_float<T>(static_cast<float>(random() % 2001) / 1000 - 1);
        std::memcpy(at(offset), &value, sizeof value);
      }
    });
  }

  [[nodiscard]] Bytes read() const {
    Bytes values(offsets_.size() * size_);
    for (size_t k = 0; k < offsets_.size(); ++k)
      std::memcpy(&values[k * size_], at(offsets_[k]), size_);
    return values;
  }
  void write(const Bytes& values) const {
    for (size_t k = 0; k < offsets_.size(); ++k)
      std::memcpy(at(offsets_[k]), &values[k * size_], size_);
  }

  void forbid_writing() const { mprotect(pages_.get(), bytes_, PROT_READ); }

  // Clears the elements, and returns whether all else is still zero. A vast array is not searched.
  [[nodiscard]] bool has_clean_gaps() const {
    write(Bytes(offsets_.size() * size_));
    return bytes_ > 1 << 24 || std::all_of(pages_.get(), pages_.get() + bytes_,
                                           [](std::byte byte) { return byte == std::byte{}; });
  }

  plait_tensor tensor;

 private:
  [[nodiscard]] std::byte* at(int64_t offset) const {
    return static_cast<std::byte*>(tensor.data) + offset;
  }

  // Permuted, padded, reversed or expanded, and now and then with offsets past 2^31 elements.
  void draw_strides(Random& random, bool may_be_expanded) {
    std::vector<int> order(tensor.rank);
    std::iota(order.rbegin(), order.rend(), 0);
    if (random() % 4 == 0) std::ranges::shuffle(order, random);
    int64_t stride = one_of<int64_t>(random, {1, 1, 1, 1, 1, 2});
    for (const int axis : order) {
#ifndef PLAIT_IS_EMULATED  // qemu spends memory on every page that is mapped
      if (axis == order.back() && tensor.shape[axis] <= 4 && random() % 8 == 0)
        stride += int64_t{1} << 31;
#endif
      tensor.strides[axis] =
          stride * one_of<int64_t>(random, {1, 1, 1, 1, 1, 1, 1, 1, -1, may_be_expanded ? 0 : 1});
      stride = stride * tensor.shape[axis] + one_of<int64_t>(random, {0, 0, 0, 1, 8});
    }
  }

  int64_t size_;
  int64_t bytes_ = 0;
  std::vector<int64_t> offsets_;  // of the elements, in bytes
  std::shared_ptr<std::byte> pages_;
};

// One seeded call, on odd layouts, and the results that it must give: those on row-major arrays.
class Case {
 public:
  Case(const Operator& op, uint64_t seed) : op_(op), seed_(seed) {
    Random random(seed);
    operands_ = operands_of(op, draw_sizes(random), random);
    std::vector<GuardedArray> plain;
    Arguments plain_arguments;
    for (const Operand& operand : operands_) {
      arguments_.tensors.push_back(arrays_.emplace_back(operand, random, random() % 3 != 0).tensor);
      plain_arguments.tensors.push_back(plain.emplace_back(operand, random, false).tensor);
      arrays_.back().fill(random);
      if (operand.is_output) continue;
      plain.back().write(arrays_.back().read());
      for (const GuardedArray* input : {&plain.back(), &arrays_.back()}) input->forbid_writing();
    }
    arguments_.context.blocks = one_of<int64_t>(random, {0, 1, 2, 7});
    arguments_.split_k = one_of<int64_t>(random, {0, 1, 3});
    is_expectation_sound_ = op.call(plain_arguments) == PLAIT_OK;
    for (const GuardedArray& array : plain) expected_.push_back(array.read());
  }

  plait_status run() { return op_.call(arguments_); }

  // It clears the results.
  [[nodiscard]] bool has_right_results() const {
    bool is_right = is_expectation_sound_;
    for (size_t k = 0; k < arrays_.size(); ++k) {
      if (!operands_[k].is_output) continue;
      is_right &= operands_[k].follows_strides || arrays_[k].read() == expected_[k];
      is_right &= arrays_[k].has_clean_gaps();
    }
    if (!is_right)
      std::printf("%s is wrong with seed %llu; last error: %s\n", op_.name,
                  static_cast<unsigned long long>(seed_), plait_last_error());
    return is_right;
  }

  bool passes() {
    is_expectation_sound_ &= run() == PLAIT_OK;
    return has_right_results();
  }

 private:
  const Operator& op_;
  uint64_t seed_;
  std::vector<Operand> operands_;
  std::vector<GuardedArray> arrays_;
  Arguments arguments_;
  std::vector<Bytes> expected_;
  bool is_expectation_sound_ = false;
};

}  // namespace abuse
