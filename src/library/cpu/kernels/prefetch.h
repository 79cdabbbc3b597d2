// Spreads the fetching of the next tokens over the arithmetic on the present ones.
#pragma once

#include <cstddef>

#include "cpu/jobs.h"
#include "cpu/simd/simd.h"

namespace plait::cpu::PLAIT_ISA {

// A queue of pieces of memory. A compute loop takes a few, and prefetches them a line at a time.
class RowPrefetcher {
 public:
  static constexpr int64_t kPieceBytes = 1024;

  // `idle` is a piece that is already in cache, to hand out when the queue is empty.
  explicit RowPrefetcher(const void* idle) : idle_(static_cast<const std::byte*>(idle)) {}

  void add(const Rows& rows, Range tokens, int64_t streams, Range columns) {
    if (rows.data == nullptr) return;
    const int64_t size = core::size_of(rows.dtype);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        const std::byte* const row =
            rows.data + (token * rows.token_stride + stream * rows.stream_stride) * size;
        for (int64_t at = columns.begin * size; at < columns.end * size; at += kPieceBytes) {
          if (count_ < kCapacity) pieces_[count_++] = row + at;
        }
      }
    }
  }

  const std::byte* take() { return taken_ < count_ ? pieces_[taken_++] : idle_; }

  // For a loop with no registers to spare: prefetches the queue's next `bytes` in one go.
  PLAIT_INLINE void fetch(int64_t bytes) {
    for (; bytes > 0 && taken_ < count_; bytes -= 256) {
      for (int line = 0; line < 4; ++line) prefetch(pieces_[taken_] + fetched_ + line * 64);
      fetched_ = (fetched_ + 256) % kPieceBytes;
      taken_ += fetched_ == 0 ? 1 : 0;
    }
  }

 private:
  static constexpr int kCapacity = 384;

  const std::byte* idle_;
  const std::byte* pieces_[kCapacity];
  int count_ = 0;
  int taken_ = 0;
  int64_t fetched_ = 0;  // of the next piece
};

}  // namespace plait::cpu::PLAIT_ISA
