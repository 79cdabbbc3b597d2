// A product with a few rows, which is bound by memory. Weights go from there to the multiply-adds
// through registers alone.
#pragma once

#include "cpu/kernels/linear/readers.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int kMostGemvRows = 4;

// Adds the bias, rounds and stores a pair of vectors of one row. Adding +0 first turns a sum of -0
// into +0, so that its sign does not depend on how many zeros padded K.
inline void store_results(const LinearJob& job, int64_t row, int64_t column, Pair totals) {
  core::with_type(job.out_dtype, [&]<class T>() {
    for_each_pair(core::up_to(column, kPairLanes, job.weight.rows),
                  [&](int64_t first, auto access) PLAIT_INLINE_LAMBDA {
                    const Pair sum = totals + Pair{};
                    access.write(reinterpret_cast<T*>(job.out[row]) + first,
                                 job.bias == nullptr ? sum : sum + access.read(job.bias + first));
                  });
  });
}

template <class F, int kHeight>
class Gemv {
 public:
  explicit Gemv(const LinearJob& job) : job_(job) {}

  bool run(Range columns) {
    for (int64_t column = columns.begin; column < columns.end; column += kPairLanes) {
      Vec low[kHeight];
      Vec high[kHeight] = {};
      multiply(column, columns.end, low);
      if (column + kLanes < columns.end) multiply(column + kLanes, columns.end, high);
      for (int r = 0; r < kHeight; ++r) store_results(job_, r, column, {low[r], high[r]});
    }
    return smallest_.is_at_least(kLeastWeightExponent);
  }

 private:
  static constexpr int64_t kWindowRuns = 64;  // whose scales are read at once
  // Runs whose steps take turns, as each step waits for the one before it.
  static constexpr int kInterleaved = core::min(F::kStripRuns, kLanes == 16 && kHeight == 1 ? 4
                                                               : kHeight < 3                ? 2
                                                                                            : 1);
  using SliceSums = Vec[kSlices][kHeight];

  // One vector of columns.
  [[gnu::noinline]] void multiply(int64_t column, int64_t end, Vec (&totals)[kHeight]) {
    const StripReader<F> reader(job_.weight, column);
    WeightPrefetcher next(job_.weight, core::up_to(column + kLanes, kLanes, end), {0, job_.runs},
                          F::kRunBytes);
    SliceSums slices;  // `= {}` becomes a string instruction, which is slow to start
    PLAIT_UNROLL
    for (int k = 0; k < kSlices * kHeight; ++k) slices[k / kHeight][k % kHeight] = Vec{};
    SmallestMagnitude smallest = smallest_;
    Vec scales[F::kIsQuantised ? kWindowRuns + kSpareScales : 1];
    for (int64_t first = 0; first < job_.runs; first += kWindowRuns) {
      const Range window = core::up_to(first, kWindowRuns, job_.runs);
      if constexpr (F::kIsQuantised) {
        read_scales(job_.weight, column, window, scales, 1);
        std::fill_n(scales + length(window), F::kStripRuns, Vec{});
      }
      for (int64_t run = first; run < window.end; run += F::kStripRuns) {
        Vec words[StripReader<F>::kWords];
        reader.read(run, words);
        PLAIT_UNROLL
        for (const Vec word : words) {
          if constexpr (F::kMayBeTiny) smallest.see(word);
        }
        add_strip(words, run, scales + (F::kIsQuantised ? run - first : 0), slices, next);
      }
    }
    smallest_ = smallest;
    for (int r = 0; r < kHeight; ++r) {
      totals[r] = ((slices[0][r] + slices[1][r]) + (slices[2][r] + slices[3][r])) +
                  ((slices[4][r] + slices[5][r]) + (slices[6][r] + slices[7][r]));
    }
  }

  PLAIT_INLINE void add_strip(const Vec* words, int64_t first_run, const Vec* scales,
                              SliceSums& slices, WeightPrefetcher& next) const {
    constexpr int kFetches = kLanes * F::kStripBytes / 256;
    const float* const x = job_.packed + first_run * kHeight * F::kRunWords;
    Vec sums[F::kStripRuns][kHeight] = {};
    PLAIT_UNROLL
    for (int word = 0; word < F::kStoredRunWords; ++word) {
      if (word % (F::kStoredRunWords / kFetches) == 0) next.fetch<4>();
      PLAIT_UNROLL
      for (int first = 0; first < F::kStripRuns; first += kInterleaved) {
        decltype(F::decode(Vec{})) decoded[kInterleaved];
        PLAIT_UNROLL
        for (int k = 0; k < kInterleaved; ++k)
          decoded[k] = F::decode(words[(first + k) * F::kStoredRunWords + word]);
        PLAIT_UNROLL
        for (int k = 0; k < kInterleaved * F::kStepsPerWord; ++k) {
          const int run = first + k % kInterleaved;
          const int step = k / kInterleaved;
          const Vec factors = F::factors(decoded[k % kInterleaved], step);
          PLAIT_UNROLL
          for (int r = 0; r < kHeight; ++r) {
            const int index = (run * kHeight + r) * F::kRunWords + word * F::kStepsPerWord + step;
            F::add_products(sums[run][r], splat(x[index]), factors);
          }
        }
      }
    }
    PLAIT_UNROLL
    for (int run = 0; run < F::kStripRuns; ++run) {
      Vec* const totals = slices[job_.slice_of_run[first_run + run]];
      PLAIT_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        totals[r] =
            F::kIsQuantised ? fma(sums[run][r], scales[run], totals[r]) : sums[run][r] + totals[r];
      }
    }
  }

  const LinearJob& job_;
  SmallestMagnitude smallest_;
};

}  // namespace plait::cpu::PLAIT_ISA
