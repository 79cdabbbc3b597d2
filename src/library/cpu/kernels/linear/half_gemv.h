// The GEMV of a quantised weight, by way of fp16. A strip is decoded into the first-level cache,
// and widened as it is loaded. That spares AVX2 shuffles, and frees the registers for a second
// vector of columns. The bits are Gemv's.
#pragma once

#include <algorithm>

#include "cpu/kernels/linear/gemv.h"

#ifdef PLAIT_HAS_HALF_TRANSPOSE

namespace plait::cpu::PLAIT_ISA {

template <class F, int kHeight>
class HalfGemv {
 public:
  explicit HalfGemv(const LinearJob& job) : job_(job) {}

  // Returns false for the rare values that it would get wrong.
  bool run(Range columns) {
    if (kIsFp8 && !has_ordinary_activations()) return false;
    for (int64_t column = columns.begin; column < columns.end; column += kPairLanes) {
      if (!multiply(column, columns.end)) return false;
    }
    return true;
  }

 private:
  static constexpr bool kIsFp8 = F::kFormat == WeightFormat::kFp8;
  // Runs whose steps take turns, so that eight sums or fewer hide each other's latency.
  static constexpr int kInterleaved = std::clamp(4 / kHeight, 1, F::kStripRuns);
  using Slices = SliceSums<F, kHeight>;
  static constexpr int kCodes = F::kCodesPerWord / 2;  // in 16 bits
  static constexpr int kPanelVectors = F::kStripRuns * kRun / 2;

  // Where a panel has one value of K. `transpose_halves` takes 16 columns, and gives two in a
  // vector.
  static constexpr int place_of(int k) {
    const int column = k / kCodes;
    return ((column / 16 * 8 + column % 8) * kCodes + k % kCodes) * 16 + column % 16 / 8 * 8;
  }

  // Sums of shrunken products round as the true ones do, if none is near either end of fp32.
  [[nodiscard]] bool has_ordinary_activations() const {
    constexpr auto kLeast = std::bit_cast<uint32_t>(0x1p-100F);
    constexpr auto kMost = std::bit_cast<uint32_t>(0x1p100F);
    Words furthest = {};
    for (int64_t k = 0; k < job_.runs * kHeight * kRun; k += kLanes) {
      const Words size = std::bit_cast<Words>(load(job_.packed + k)) & 0x7fffffff;
      const Words above = size == 0 ? size : size - kLeast;
      furthest = furthest > above ? furthest : above;
    }
    return !is_any(furthest > kMost - kLeast);
  }

  // One pair of vectors of columns. If the second would be empty, it repeats the first.
  [[gnu::noinline]] bool multiply(int64_t column, int64_t end) const {
    const int64_t second = column + kLanes < end ? column + kLanes : column;
    const StripReader<F> readers[] = {{job_.weight, column}, {job_.weight, second}};
    WeightPrefetcher next(job_.weight, core::up_to(column + kPairLanes, kPairLanes, end),
                          {0, job_.runs}, F::kRunBytes);
    Slices low(job_, column);
    Slices high(job_, second);
    for (int64_t first = 0; first < job_.runs; first += Slices::kWindowRuns) {
      const Range window = low.read_window(first);
      high.read_window(first);
      for (int64_t run = first; run < window.end; run += F::kStripRuns) {
        Halves panels[2 * kPanelVectors];
#pragma GCC unroll 1
        for (int k = 0; k < 2; ++k) {
          if (!decode(readers[k].locate(run), panels + k * kPanelVectors, next)) return false;
        }
        const auto* values = reinterpret_cast<const core::Half*>(panels);
        advance(values, 0);  // or the compiler would take them out of registers, by shuffles
#pragma GCC unroll 1
        for (int done = 0; done < F::kStripRuns; done += kInterleaved) {
          add_runs(values + place_of(done * kRun), run + done, low, high);
        }
      }
    }
    for (int r = 0; r < kHeight; ++r) store_results(job_, r, column, {low.total(r), high.total(r)});
    return true;
  }

  // Returns false at an FP8 NaN, which the decoder takes for a number.
  PLAIT_INLINE static bool decode(Strip strip, Halves* to, WeightPrefetcher& next) {
    Bytes largest = {};
    PLAIT_UNROLL
    for (size_t first = 0; first < F::kStripBytes; first += sizeof(Vec)) {
      next.fetch<4>();
      const uint8_t* fours[] = {strip.data + first, strip.data + first};
      advance(fours[1], 4 * strip.row_bytes);
      Vec columns[8];
      transpose_halves([&](int i)
                           PLAIT_INLINE_LAMBDA { return fours[i / 4] + i % 4 * strip.row_bytes; },
                       columns);
      PLAIT_UNROLL
      for (const Vec codes : columns) {
        if constexpr (kIsFp8) {
          const Bytes negative = std::bit_cast<Bytes>(codes) | 0x80;
          largest = largest > negative ? largest : negative;
          decode_e4m3_to_halves(codes, to);
        } else {
          decode_e2m1_to_halves(codes, to);
        }
        to += kCodes;
      }
    }
    return !is_any(largest == 0xff);
  }

  PLAIT_INLINE void add_runs(const core::Half* panels, int64_t first_run, Slices& low,
                             Slices& high) const {
    const float* const x = job_.packed + first_run * kHeight * kRun;
    Pair sums[kInterleaved][kHeight];
    PLAIT_UNROLL
    for (int k = 0; k < kInterleaved * kHeight; ++k) sums[k / kHeight][k % kHeight] = Pair{};
    PLAIT_UNROLL
    for (int step = 0; step < kRun; ++step) {
      PLAIT_UNROLL
      for (int run = 0; run < kInterleaved; ++run) {
        const core::Half* const from = panels + place_of(run * kRun + F::source_of(step));
        const Pair factors = {load(from), load(from + kPanelVectors * kPairLanes)};
        PLAIT_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          const Vec value = splat(x[(run * kHeight + r) * kRun + step]);
          accumulate(sums[run][r].low, value, factors.low);
          accumulate(sums[run][r].high, value, factors.high);
        }
      }
    }
    PLAIT_UNROLL
    for (int k = 0; k < kInterleaved * kHeight; ++k) {
      const Pair sum = sums[k / kHeight][k % kHeight];
      const Pair restored = kIsFp8 ? splat(kE4m3Shrinkage) * sum : sum;
      low.add(first_run + k / kHeight, k % kHeight, restored.low);
      high.add(first_run + k / kHeight, k % kHeight, restored.high);
    }
  }

  const LinearJob& job_;
};

}  // namespace plait::cpu::PLAIT_ISA

#endif
