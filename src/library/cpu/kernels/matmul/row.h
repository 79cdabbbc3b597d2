// GEMV: a product with one row. It uses each value of b once, so it does not pack b. Its words
// are fp32 on every level, as widening a pair costs no more than to watch it for subnormals.
#pragma once

#include "cpu/kernels/matmul/microkernels.h"

namespace plait::cpu::PLAIT_ISA {

// A visitor for a TransposedLoader. It adds each word times its factor to `sum`, odd words first.
class ProductAdder {
 public:
  PLAIT_INLINE ProductAdder(Vec& sum, const float* factors) : sum_(sum), factors_(factors) {}

  PLAIT_INLINE void operator()(int64_t j, Vec words) const {
    if (j % 2 == 0) {
      even_ = words;
    } else {
      accumulate(sum_, splat(factors_[j]), words);
      accumulate(sum_, splat(factors_[j - 1]), even_);
    }
  }

 private:
  Vec& sum_;
  const float* factors_;
  mutable Vec even_ = {};
};

template <class T>
class GemvBlock {
 public:
  static constexpr int64_t kDepth = Fp32Microkernel::kDepth;

  GemvBlock(const MatmulJob& job, const Block& block, const Sums& sums, float* workspace)
      : job_(job), block_(block), sums_(sums), factors_(workspace) {}

  void run() const {
    for (int64_t first = block_.chunks.begin; first < block_.chunks.end; first += kMostPackedRows) {
      const Range chunks = core::up_to(first, kMostPackedRows, block_.chunks.end);
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        float* const row = factors_ + (chunk - first) * kRowWords;
        // b's padding meets the words beyond a's end, which must not be NaN.
        if (length(k_of(chunk)) < kDepth) std::memset(row, 0, kRowWords * sizeof(float));
        pack_rows<Fp32Microkernel>(Submatrix<T>(job_.a, block_.rows, k_of(chunk)), row);
      }
      if (job_.b.is_along_k) {
        for (int64_t line = 0; line < length(block_.columns); line += kLanes)
          run_across(line, chunks);
      } else if (job_.b.panel_stride != 0) {
        for (int64_t line = 0; line < length(block_.columns); line += kPanelVectors * kLanes)
          run_panels(line, chunks);
      } else {
        for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) run_along(chunk, first);
      }
    }
  }

 private:
  // One sum waits for each multiply-add before it, so several chunks' sums take turns.
  static constexpr int kAtOnce = 2;
  static constexpr int kPanelVectors = 8;
  static constexpr int64_t kLine = 64 / sizeof(T);

  [[nodiscard]] Range k_of(int64_t chunk) const {
    return core::up_to(chunk * kDepth, kDepth, job_.depth);
  }

  PLAIT_INLINE void keep(int64_t chunk, int64_t line, Vec sum) const {
    float* const to = sums_.data + (chunk - block_.chunks.begin) * sums_.chunk_stride + line;
    store_one(to, sums_.chunk_stride == 0 && chunk > block_.chunks.begin ? load(to) + sum : sum);
  }

  // One vector of b's columns, each of which is a long run of memory.
  [[gnu::noinline]] void run_across(int64_t line, Range chunks) const {
    const Submatrix<T> b(job_.b, {block_.columns.begin + line, block_.columns.end},
                         {chunks.begin * kDepth, core::min(chunks.end * kDepth, job_.depth)});
    int64_t done = 0;
    for (; (done + kAtOnce) * kDepth <= b.depth; done += kAtOnce) {
      const TransposedLoader<T> lines(b.data + done * kDepth, b.stride, b.lines);
      const float* const factors = factors_ + done * kRowWords;
      // What comes next: more of these lines, or else the start of the next vector's.
      const int64_t ahead = (done + kAtOnce) * kDepth < b.depth ? kAtOnce * kDepth
                                                                : kLanes * b.stride - done * kDepth;
      Vec sums[kAtOnce] = {};
      for (int64_t k = 0; k < kDepth; k += lines.kPiece) {
        for (int64_t next = core::round_up(kAtOnce * k, kLine); next < kAtOnce * (k + lines.kPiece);
             next += kLine) {
          lines.prefetch_line(ahead + next);
        }
        PLAIT_UNROLL
        for (int c = 0; c < kAtOnce; ++c) {
          lines.template read<1>(c * kDepth + k,
                                 ProductAdder(sums[c], factors + c * kRowWords + k));
        }
      }
      PLAIT_UNROLL
      for (int c = 0; c < kAtOnce; ++c) keep(chunks.begin + done + c, line, sums[c]);
    }
    for (; done < length(chunks); ++done) {
      const float* const factors = factors_ + done * kRowWords;
      Vec sum = {};
      TransposedLoader<T>(b.data + done * kDepth, b.stride, b.lines)
          .template read_all<1>(length(k_of(chunks.begin + done)), ProductAdder(sum, factors));
      keep(chunks.begin + done, line, sum);
    }
  }

  // A few panels side by side, as one stream of memory would not reach the bandwidth.
  [[gnu::noinline]] void run_panels(int64_t line, Range chunks) const {
    const Submatrix<T> b(job_.b, block_.columns, {0, job_.depth});
    const int64_t vectors = core::min(core::divide_up(b.lines - line, kLanes), kPanelVectors);
    const T* columns[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v)
      columns[v] = b.data + b.offset_of(line + core::min(v, vectors - 1) * kLanes);
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      const Range some_k = k_of(chunk);
      const float* const factors = factors_ + (chunk - chunks.begin) * kRowWords;
      Vec sums[kPanelVectors] = {};
      for (int turn = 0; turn < core::round_up(length(some_k), 2); ++turn) {
        const int word = odd_first(turn);
        if (word == length(some_k)) continue;
        PLAIT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const T* const from = columns[v] + (some_k.begin + word) * b.stride;
          if (v * kLanes % kLine == 0) prefetch(from + 32 * b.stride);
          accumulate(sums[v], splat(factors[word]), load(from));
        }
      }
      for (int64_t v = 0; v < vectors; ++v) keep(chunk, line + v * kLanes, sums[v]);
    }
  }

  // One chunk of the block, a few rows of b at a time.
  [[gnu::noinline]] void run_along(int64_t chunk, int64_t first_packed) const {
    constexpr int kRun = 8;
    const float* const factors = factors_ + (chunk - first_packed) * kRowWords;
    Vec* const sums = reinterpret_cast<Vec*>(factors_ + kMostPackedRows * kRowWords);
    const int64_t vectors = core::divide_up(length(block_.columns), kLanes);
    for (int64_t v = 0; v < vectors; ++v) sums[v] = Vec{};
    const Submatrix<T> b(job_.b, block_.columns, k_of(chunk));
    // The hardware would hardly have found a short row before it ended.
    const bool is_short = b.lines * sizeof(T) <= 2048 && b.stride >= 2 * b.lines;
    for_each_run<1, kRun>(
        b, [=](int64_t v, int64_t first, const Vec(&words)[kRun]) PLAIT_INLINE_LAMBDA {
          if (is_short && v * kLanes % kLine == 0) {
            PLAIT_UNROLL
            for (int j = 0; j < kRun; ++j)
              prefetch(b.data + (first + 2 * kRun + j) * b.stride + v * kLanes);
          }
          Vec sum = sums[v];
          PLAIT_UNROLL
          for (int j = 0; j < kRun; ++j)
            accumulate(sum, splat(factors[first + odd_first(j)]), words[odd_first(j)]);
          sums[v] = sum;
        });
    for (int64_t v = 0; v < vectors; ++v) keep(chunk, v * kLanes, sums[v]);
  }

  const MatmulJob& job_;
  const Block& block_;
  const Sums& sums_;
  float* factors_;  // a's chunks, packed as if each were a row
};

}  // namespace plait::cpu::PLAIT_ISA
