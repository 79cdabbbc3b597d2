// Reads a vector's worth of a stored weight's rows, and their scales, with one row in each lane.
#pragma once

#include <algorithm>

#include "cpu/kernels/linear/formats.h"

namespace plait::cpu::PLAIT_ISA {

struct Strip {
  const uint8_t* data;
  int64_t row_bytes, run_bytes;
};

template <class F>
class StripReader {
 public:
  static constexpr int kWords = F::kStripBytes / 4;

  // The last row of the weight fills any spare lanes.
  PLAIT_INLINE StripReader(const StoredWeight& weight, int64_t first_row)
      : weight_(weight),
        first_(reinterpret_cast<const uint8_t*>(weight.data) + first_row * weight.row_bytes),
        rows_(core::min(weight.rows - first_row, kLanes)),
        whole_runs_(rows_ == kLanes ? weight.depth / kRun : 0) {}

  // The strip from `run` on. Beyond K it is zero.
  [[nodiscard]] PLAIT_INLINE Strip locate(int64_t run) const {
    if (run + F::kStripRuns > whole_runs_) [[unlikely]] {
      pad(run);
      return {padded_[0], F::kStripBytes, F::kRunBytes};
    }
    return {first_ + run * weight_.run_bytes, weight_.row_bytes, weight_.run_bytes};
  }

  PLAIT_INLINE void read(int64_t run, Vec (&words)[kWords]) const {
    const Strip strip = locate(run);
    PLAIT_UNROLL
    for (int first = 0; first < kWords; first += kTransposedWords) {
      const uint8_t* const piece = F::kIsQuantised
                                       ? strip.data + 4 * first
                                       : strip.data + first / F::kStoredRunWords * strip.run_bytes +
                                             first % F::kStoredRunWords * 4;
      const uint8_t* quarters[kLanes / 4];  // few enough pointers to stay in registers
      PLAIT_UNROLL
      for (int k = 0; k < kLanes / 4; ++k) advance(quarters[k] = piece, 4 * k * strip.row_bytes);
      for_each_transposed(
          [&](int i) PLAIT_INLINE_LAMBDA { return quarters[i / 4] + i % 4 * strip.row_bytes; },
          [&](int j, Vec word) PLAIT_INLINE_LAMBDA { words[first + j] = word; });
    }
  }

 private:
  [[gnu::noinline]] void pad(int64_t first_run) const {
    std::memset(padded_, 0, sizeof padded_);
    for (int64_t run = first_run; run < first_run + F::kStripRuns && run * kRun < weight_.depth;
         ++run) {
      const int64_t bytes = core::min(weight_.depth - run * kRun, kRun) * F::kRunBytes / kRun;
      for (int64_t i = 0; i < rows_; ++i) {
        uint8_t* const to = padded_[i] + (run - first_run) * F::kRunBytes;
        const uint8_t* const from = first_ + i * weight_.row_bytes + run * weight_.run_bytes;
        bytes == F::kRunBytes ? std::memcpy(to, from, F::kRunBytes) : std::memcpy(to, from, bytes);
      }
    }
  }

  const StoredWeight& weight_;
  const uint8_t* first_;
  int64_t rows_, whole_runs_;
  alignas(64) mutable uint8_t padded_[kLanes][F::kStripBytes];
};

PLAIT_INLINE float scale_at(const Rows& scales, int64_t row, int64_t column) {
  if (scales.data == nullptr) return 1;
  if (scales.dtype == PLAIT_FP32) return scales.at<float>(row)[column];
  const uint32_t code = scales.at<uint8_t>(row)[column];
  return std::bit_cast<float>(code << 23 | (code == 0 || code == 255 ? 1 << 22 : 0));
}

// What `read_scales` may write beyond the runs that it is asked for.
inline constexpr int64_t kSpareScales = 64;

// Writes a vector for each of `runs`, `stride` vectors apart.
[[gnu::noinline]] inline void read_scales(const StoredWeight& weight, int64_t first_row, Range runs,
                                          Vec* to, int64_t stride) {
  const Rows& scales = weight.scales;
  const int64_t rows = core::min(weight.rows - first_row, kLanes);
  if (scales.data != nullptr && weight.block_rows == 1 && weight.block_runs == 1) {
    const auto read = [&]<class T>(const T* first, const auto& visit) PLAIT_INLINE_LAMBDA {
      const TransposedLoader<T> loader(first + runs.begin, scales.token_stride, rows);
      for (int64_t k = 0; k < length(runs); k += 64 / sizeof(T)) {
        loader.prefetch_line(kLanes * scales.token_stride + k);
      }
      loader.template read_all<4 / sizeof(T)>(length(runs), visit);
    };
    if (scales.dtype == PLAIT_FP32) {
      read(scales.at<float>(first_row),
           [=](int64_t run, Vec word) PLAIT_INLINE_LAMBDA { to[run * stride] = word; });
    } else {
      read(scales.at<uint8_t>(first_row), [=](int64_t four, Vec word) PLAIT_INLINE_LAMBDA {
        if (4 * four >= length(runs)) return;
        PLAIT_UNROLL
        for (int k = 0; k < 4; ++k) to[(4 * four + k) * stride] = decode_e8m0(word, k);
      });
    }
    return;
  }
  first_row += weight.skipped_rows;
  runs = {runs.begin + weight.skipped_runs, runs.end + weight.skipped_runs};
  const int64_t top = first_row / weight.block_rows;
  const bool is_one_block = first_row + rows <= (top + 1) * weight.block_rows;
  for (int64_t run = runs.begin, block = run / weight.block_runs; run < runs.end; ++block) {
    Vec scale = splat(scale_at(scales, top, block));
    for (int64_t i = 1; i < rows && !is_one_block; ++i) {
      const int64_t row = first_row + i;
      scale[i] = scale_at(scales, weight.block_rows == 1 ? row : row / weight.block_rows, block);
    }
    for (const int64_t end = core::min((block + 1) * weight.block_runs, runs.end); run < end;
         ++run) {
      to[(run - runs.begin) * stride] = scale;
    }
  }
}

// Goes through some rows and runs of a weight in the order of their addresses, a few lines at a
// time. The hardware would lose track of so many rows at once.
class WeightPrefetcher {
 public:
  WeightPrefetcher() = default;
  PLAIT_INLINE WeightPrefetcher(const StoredWeight& weight, Range rows, Range runs,
                                int64_t run_bytes)
      : piece_(weight.data + rows.begin * weight.row_bytes + runs.begin * weight.run_bytes) {
    const bool is_in_panels = weight.run_bytes != run_bytes;
    pieces_ = is_in_panels ? length(runs) : length(rows);
    bytes_ = (is_in_panels ? length(rows) : length(runs)) * run_bytes;
    stride_ = is_in_panels ? weight.run_bytes : weight.row_bytes;
    if (stride_ == bytes_) bytes_ *= std::exchange(pieces_, 1);
    if (length(rows) <= 0) pieces_ = 0;
  }

  // How many calls of `fetch` it takes.
  template <int kLines>
  [[nodiscard]] PLAIT_INLINE int64_t fetches() const {
    return pieces_ * core::divide_up(bytes_, 64 * kLines);
  }

  template <int kLines>
  PLAIT_INLINE void fetch() {
    if (pieces_ == 0) return;
    PLAIT_UNROLL
    for (int line = 0; line < kLines; ++line) prefetch(piece_ + done_ + 64 * line);
    done_ += 64 * kLines;
    if (done_ < bytes_) return;
    prefetch(piece_ + bytes_ - 1);  // a piece may start anywhere in a line
    piece_ += stride_;
    done_ = 0;
    --pieces_;
  }

 private:
  const std::byte* piece_ = nullptr;
  int64_t pieces_ = 0, bytes_ = 0, stride_ = 0, done_ = 0;
};

}  // namespace plait::cpu::PLAIT_ISA
