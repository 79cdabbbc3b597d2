// Bytes on the device that is being checked.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/device.h"

namespace plait::check {

// The calling thread's, while `run` runs.
inline thread_local const devices::Device* device_in_use = nullptr;

// The bytes are made on the host, and move to the device when their address is first needed.
class Memory {
 public:
  using Bytes = std::vector<std::byte>;

  explicit Memory(Bytes bytes) : size_(std::ssize(bytes)), host_(std::move(bytes)) {}
  Memory(const Memory& other) : Memory(other.read()) {}
  Memory(Memory&&) = default;
  Memory& operator=(const Memory& other) { return *this = Memory(other); }
  Memory& operator=(Memory&&) = default;
  ~Memory() = default;

  [[nodiscard]] int64_t size() const { return size_; }

  [[nodiscard]] std::byte* address() const {
    if (!moved_ && size_ > 0) {
      moved_ = device_in_use->allocate(size_);
      if (!moved_) throw std::bad_alloc();
      device_in_use->copy(moved_.get(), host_.data(), size_);
      host_ = Bytes();
    }
    return static_cast<std::byte*>(moved_.get());
  }

  [[nodiscard]] Bytes read() const { return read(0, size_); }
  [[nodiscard]] Bytes read(int64_t first, int64_t count) const {
    if (!moved_) return {host_.begin() + first, host_.begin() + first + count};
    Bytes bytes(count);
    device_in_use->copy(bytes.data(), address() + first, count);
    return bytes;
  }

  void write(int64_t first, const void* from, int64_t count) {
    if (moved_) {
      device_in_use->copy(address() + first, from, count);
    } else {
      std::copy_n(static_cast<const std::byte*>(from), count, host_.begin() + first);
    }
  }

  bool operator==(const Memory& other) const { return read() == other.read(); }

 private:
  int64_t size_;
  mutable Bytes host_;
  mutable std::shared_ptr<void> moved_;
};

}  // namespace plait::check
