// The entry points of `linear` for one format: packing, the choice of a product, and widening.
#pragma once

#include "cpu/kernels/copy.h"
#include "cpu/kernels/linear/gemm.h"
#include "cpu/kernels/linear/half_gemv.h"

namespace plait::cpu::PLAIT_ISA {

template <class F>
bool pack_activations(const std::byte* const* rows, plait_dtype dtype, int64_t height,
                      int64_t depth, float* packed) {
  using Element = std::conditional_t<F::kPerWord == 1, float, core::BFloat16>;
  using Bits = std::conditional_t<F::kPerWord == 1, uint32_t, uint16_t>;
  const int64_t runs = padded_runs(depth);
  const auto pack_row = [&]<class T>(const T* from, Bits* to) {
    for (int64_t k = 0; k < runs * kRun; k += kRun, to += height * kRun) {
      T padded[kRun];
      const T* values = from + k;
      if (k + kRun > depth) {
        std::copy_n(from + core::min(k, depth), std::max<int64_t>(depth - k, 0),
                    static_cast<T*>(std::memset(padded, 0, sizeof padded)));
        values = padded;
      }
      Bits run[kRun];
      if constexpr (std::is_same_v<T, Element>) {
        std::memcpy(run, values, sizeof run);
      } else {
        convert(values, reinterpret_cast<Element*>(run), kRun);
      }
      PLAIT_UNROLL
      for (int place = 0; place < kRun; ++place) to[place] = run[F::source_of(place)];
    }
  };
  for (int64_t r = 0; r < height; ++r) {
    Bits* const to = reinterpret_cast<Bits*>(packed) + r * kRun;
    if constexpr (F::kPerWord == 1) {
      core::with_type(dtype, [&]<class T>() { pack_row(reinterpret_cast<const T*>(rows[r]), to); });
    } else {
      pack_row(reinterpret_cast<const Element*>(rows[r]), to);
    }
  }
  SmallestMagnitude smallest;
  for (int64_t k = 0; k < runs * height * F::kRunWords && F::kPerWord == 2; k += kLanes) {
    smallest.see(load(packed + k));
  }
  return smallest.is_at_least(kLeastActivationExponent);
}

// On AVX2 the GEMM's panels cost as much as eight rows. Up to ten do better in two passes without.
inline constexpr int kMostGemvRows = kLanes == 8 ? kLinearTileRows : 4;
inline constexpr int kMostRowsInTwoPasses = kLanes == 8 ? 10 : 0;

template <class F, int kHeight>
bool multiply_few(const LinearJob& job, Range columns, float* /*workspace*/) {
  return Gemv<F, kHeight>(job).run(columns);
}

#ifdef PLAIT_HAS_HALF_TRANSPOSE
// One row of MXFP4 gains nothing by it.
template <class F, int kHeight>
  requires(F::kFormat == WeightFormat::kFp8 || (F::kIsQuantised && kHeight > 1))
bool multiply_few(const LinearJob& job, Range columns, float* workspace) {
  return HalfGemv<F, kHeight>(job).run(columns) || Gemm<F>(job, kHeight, workspace).run(columns);
}
#endif

template <class F, int kHeight = kMostGemvRows>
bool multiply_tile(const LinearJob& job, int64_t rows, Range columns, float* workspace) {
  if constexpr (kHeight > 1) {
    if (rows < kHeight) return multiply_tile<F, kHeight - 1>(job, rows, columns, workspace);
  }
  return multiply_few<F, kHeight>(job, columns, workspace);
}

template <class F>
bool multiply_stored(const LinearJob& job, int64_t rows, Range columns, float* workspace) {
  if (rows <= kMostGemvRows) return multiply_tile<F>(job, rows, columns, workspace);
  if (rows > kMostRowsInTwoPasses) return Gemm<F>(job, rows, workspace).run(columns);
  LinearJob second = job;
  second.packed += kLinearTileRows * padded_runs(job.weight.depth) * F::kRunWords;
  second.out += kLinearTileRows;
  // The second pass finds each block in cache.
  for (int64_t first = columns.begin; first < columns.end; first += kLinearBlockColumns) {
    const Range block = core::up_to(first, kLinearBlockColumns, columns.end);
    if (!multiply_tile<F>(job, kLinearTileRows, block, workspace) ||
        !multiply_tile<F>(second, rows - kLinearTileRows, block, workspace)) {
      return false;
    }
  }
  return true;
}

// Here the lanes run along K, and each vector of words gives its codes in the decoders' order.
template <class F>
void widen_stored(const StoredWeight& weight, Range rows, Range k, const Rows& to,
                  float* workspace) {
  constexpr int kValues = kLanes * F::kCodesPerWord;
  static_assert(kValues <= kWidenedSpare);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const std::byte* from = weight.data + row * weight.row_bytes + k.begin / kRun * F::kRunBytes;
    for (int64_t done = 0; done < length(k); done += kValues, from += sizeof(Vec)) {
      Vec word = {};
      done + kValues <= length(k)
          ? std::memcpy(&word, from, sizeof word)
          : std::memcpy(&word, from, (length(k) - done) * F::kRunBytes / kRun);
      float values[F::kCodesPerWord][kLanes];
      const auto decoded = F::decode(word);
      PLAIT_UNROLL
      for (int step = 0; step < F::kCodesPerWord; ++step)
        store_one(values[F::source_of(step)], F::factors(decoded, step));
      for (int i = 0; i < kLanes; ++i) {
        PLAIT_UNROLL
        for (int j = 0; j < F::kCodesPerWord; ++j)
          workspace[done + i * F::kCodesPerWord + j] = values[j][i];
      }
    }
    const int64_t block_columns = weight.block_runs * kRun;
    const int64_t skipped = weight.skipped_runs * kRun;
    for (int64_t first = k.begin, block = (first + skipped) / block_columns; first < k.end;
         ++block) {
      const Vec scale = splat(scale_at(weight.scales, row / weight.block_rows, block));
      const Range some = {first, core::min((block + 1) * block_columns - skipped, k.end)};
      core::with_type(to.dtype, [&]<class T>() {
        for_each_pair({some.begin - k.begin, some.end - k.begin},
                      [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
                        access.write(to.at<T>(row) + column,
                                     scale * access.read(workspace + column));
                      });
      });
      first = some.end;
    }
  }
}

template <WeightFormat kFormat, int kPerWord>
consteval LinearKernels linear_kernels() {
  using F = Format<kFormat, kPerWord>;
  const auto row_floats = [](int64_t depth) { return padded_runs(depth) * F::kRunWords; };
  LinearKernels kernels = {kLinearTileRows,     row_floats,         Gemm<F>::workspace_floats,
                           pack_activations<F>, multiply_stored<F>, nullptr};
  if constexpr (F::kIsQuantised && kPerWord == 1) kernels.widen = widen_stored<F>;
  return kernels;
}

}  // namespace plait::cpu::PLAIT_ISA
