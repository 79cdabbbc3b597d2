// A product with a few rows, which is bound by memory. Weights go from there to the multiply-adds
// through registers alone.
#pragma once

#include "cpu/kernels/linear/readers.h"

namespace plait::cpu::PLAIT_ISA {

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

// The slices of one vector of columns, to which the runs' sums are added in order.
template <class F, int kHeight>
class SliceSums {
 public:
  static constexpr int64_t kWindowRuns = 64;  // whose scales are read at once

  PLAIT_INLINE SliceSums(const LinearJob& job, int64_t column) : job_(job), column_(column) {
    PLAIT_UNROLL  // `= {}` becomes a string instruction, which is slow to start
        for (int k = 0; k < kSlices * kHeight; ++k) slices_[k / kHeight][k % kHeight] = Vec{};
  }

  PLAIT_INLINE Range read_window(int64_t first_run) {
    const Range window = core::up_to(first_run, kWindowRuns, job_.runs);
    if constexpr (F::kIsQuantised) {
      read_scales(job_.weight, column_, window, scales_, 1);
      std::fill_n(scales_ + length(window), F::kStripRuns, Vec{});
    }
    return window;
  }

  PLAIT_INLINE void add(int64_t run, int row, Vec sum) {
    Vec& total = slices_[job_.slice_of_run[run]][row];
    total = F::kIsQuantised ? fma(sum, scales_[run & (kWindowRuns - 1)], total) : sum + total;
  }

  [[nodiscard]] PLAIT_INLINE Vec total(int row) const {
    return ((slices_[0][row] + slices_[1][row]) + (slices_[2][row] + slices_[3][row])) +
           ((slices_[4][row] + slices_[5][row]) + (slices_[6][row] + slices_[7][row]));
  }

 private:
  const LinearJob& job_;
  int64_t column_;
  Vec slices_[kSlices][kHeight];
  Vec scales_[F::kIsQuantised ? kWindowRuns + kSpareScales : 1];
};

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
  // Runs whose steps take turns, as each step waits for the one before it.
  static constexpr int kInterleaved = core::min(F::kStripRuns, kLanes == 16 && kHeight == 1 ? 4
                                                               : kHeight < 3                ? 2
                                                                                            : 1);
  using Slices = SliceSums<F, kHeight>;

  // One vector of columns.
  [[gnu::noinline]] void multiply(int64_t column, int64_t end, Vec (&totals)[kHeight]) {
    const StripReader<F> reader(job_.weight, column);
    WeightPrefetcher next(job_.weight, core::up_to(column + kLanes, kLanes, end), {0, job_.runs},
                          F::kRunBytes);
    Slices slices(job_, column);
    SmallestMagnitude smallest = smallest_;
    for (int64_t first = 0; first < job_.runs; first += Slices::kWindowRuns) {
      const Range window = slices.read_window(first);
      for (int64_t run = first; run < window.end; run += F::kStripRuns) {
        Vec words[StripReader<F>::kWords];
        reader.read(run, words);
        PLAIT_UNROLL
        for (const Vec word : words) {
          if constexpr (F::kMayBeTiny) smallest.see(word);
        }
        add_strip(words, run, slices, next);
      }
    }
    smallest_ = smallest;
    for (int r = 0; r < kHeight; ++r) totals[r] = slices.total(r);
  }

  PLAIT_INLINE void add_strip(const Vec* words, int64_t first_run, Slices& slices,
                              WeightPrefetcher& next) const {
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
      PLAIT_UNROLL
      for (int r = 0; r < kHeight; ++r) slices.add(first_run + run, r, sums[run][r]);
    }
  }

  const LinearJob& job_;
  SmallestMagnitude smallest_;
};

}  // namespace plait::cpu::PLAIT_ISA
