// Lays the operands of `linear` out for AMX. The weights are a, whose rows run along K as they are
// stored, so decoding them needs no transpose. The activations are b.
#pragma once

#include <array>

#include "cpu/kernels/linear/readers.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kTileSide = 32;
inline constexpr int64_t kQuad = 4;  // runs

PLAIT_INLINE uint64_t first_lanes(int64_t count) {
  return count <= 0 ? 0 : ~uint64_t{0} >> (64 - core::min(count, 64));
}

// MXFP4's scales go into the weights themselves if they are within 2^32 of one, as real ones are.
// That is exact, and spares a trip through memory for the sums of each run.
inline constexpr int kLeastFoldedScale = 127 - 32;
inline constexpr int kFoldedScales = 64;

// The 16 values, times each of those scales.
alignas(64) inline constexpr auto kScaledE2m1 = [] {
  std::array<std::array<uint16_t, 16>, kLeastFoldedScale + kFoldedScales> table{};
  for (int scale = kLeastFoldedScale; scale < std::ssize(table); ++scale) {
    for (int code = 0; code < 16; ++code) {
      const int shift = code % 8 == 0 ? 0 : (scale - 127) * 128;
      table[scale][code] = e2m1_as_bf16(code) + shift;
    }
  }
  return table;
}();

// Shifting four copies of a run's 16 bytes puts code 4 (k % 8) + k / 8 in place k.
PLAIT_INLINE Vec decode_e2m1_run(const std::byte* codes, int64_t scale) {
  constexpr auto kShifts = table_of<Halves, uint16_t, 32>([](int k) { return k / 8 * 4; });
  const __m512i copies =
      _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
  const __m512i table = _mm512_broadcast_i64x4(load_half_vector(kScaledE2m1[scale].data()));
  return look_up(std::bit_cast<Halves>(table),
                 std::bit_cast<Halves>(_mm512_srlv_epi16(copies, bits_in(kShifts))));
}

// Up to 32 rows of a weight, which are decoded four runs at a time.
template <WeightFormat kFormat>
class WeightStrip {
 public:
  static constexpr int64_t kRunBytes = Format<kFormat, 2>::kRunBytes;

  WeightStrip() = default;
  WeightStrip(const StoredWeight& weight, Range rows)
      : first_(weight.data + rows.begin * weight.row_bytes),
        row_bytes_(weight.row_bytes),
        run_bytes_(weight.run_bytes),
        height_(length(rows)),
        depth_(weight.depth) {
    if (kFormat == WeightFormat::kFp4 && can_fold(weight, rows)) {
      scales_ = weight.scales.at<uint8_t>(rows.begin);
      scales_stride_ = weight.scales.token_stride;
    }
  }

  // Whether the products of decoded values must still be multiplied by their scales.
  [[nodiscard]] bool needs_scales() const {
    return kFormat != WeightFormat::kBf16 && scales_ == kNoScales;
  }

  // Where the decoding of one quad has got to. It goes down the rows.
  struct Cursor {
    const std::byte* codes;
    const uint8_t* scales;
    const std::byte* coming;  // what is prefetched
    int64_t coming_stride;
    Vec* to;
  };

  // A quad that is ragged is decoded at once, and then the cursor has no codes. Rows beyond the
  // strip are left as they were, and their sums go unused.
  [[nodiscard]] PLAIT_INLINE Cursor start_quad(int64_t run, Vec* to, int64_t pitch) const {
    if (height_ < kTileSide || (run + kQuad) * kRun > depth_) [[unlikely]] {
      decode_ragged(run, to, pitch);
      return {};
    }
    const std::byte* const codes = first_ + run * run_bytes();
    // MXFP4's rows share their pages, and are fetched faster in the order of their addresses.
    if (kFormat == WeightFormat::kFp4) {
      return {codes, scales_of(0, run), first_ + kTileSide * (row_bytes_ + run * kRunBytes), 64,
              to};
    }
    const bool is_near_end = run * kRunBytes + kBytesAhead >= row_bytes_;
    const int64_t ahead = kBytesAhead + (is_near_end ? (kTileSide - 1) * row_bytes_ : 0);
    return {codes, kNoScales, codes + ahead, row_bytes_, to};
  }

  template <int kRows>
  PLAIT_INLINE void decode_rows(Cursor& at, int64_t pitch) const {
    if (at.codes == nullptr) [[unlikely]]
      return;
    PLAIT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      for (int line = 0; line < kQuad * kRunBytes; line += 64) prefetch(at.coming + line);
      advance(at.coming, at.coming_stride);
      decode_quad(at.codes, run_bytes(), at.scales, at.to + i * pitch);
      advance(at.codes, row_bytes_);
      if (kFormat == WeightFormat::kFp4) advance(at.scales, scales_stride_);
    }
    advance(at.to, kRows * pitch);
  }

  PLAIT_INLINE void decode(int64_t run, Vec* to, int64_t pitch) const {
    Cursor at = start_quad(run, to, pitch);
    for (int row = 0; row < kTileSide; row += 4) decode_rows<4>(at, pitch);
  }

 private:
  static constexpr int64_t kBytesAhead = 512;
  static constexpr uint8_t kNoScales[kQuad] = {127, 127, 127, 127};

  static bool can_fold(const StoredWeight& weight, Range rows) {
    if (weight.scales.dtype == PLAIT_FP32 || weight.block_rows != 1 || weight.block_runs != 1) {
      return false;
    }
    const int64_t runs = core::divide_up(weight.depth, kRun);
    const Bytes least = Bytes{} + kLeastFoldedScale;
    Bytes above = {};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t run = 0; run < runs; run += 64) {
        const uint8_t* const codes = weight.scales.at<uint8_t>(row) + run;
        prefetch(codes + kTileSide * weight.scales.token_stride);
        above |= std::bit_cast<Bytes>(
                     _mm512_mask_loadu_epi8(bits_in(least), first_lanes(runs - run), codes)) -
                 least;
      }
    }
    return _mm512_cmpge_epu8_mask(bits_in(above), _mm512_set1_epi8(kFoldedScales)) == 0;
  }

  [[nodiscard]] PLAIT_INLINE int64_t run_bytes() const {
    return kFormat == WeightFormat::kBf16 ? run_bytes_ : kRunBytes;
  }

  [[nodiscard]] PLAIT_INLINE const uint8_t* scales_of(int64_t row, int64_t run) const {
    return scales_ == kNoScales ? scales_ : scales_ + row * scales_stride_ + run;
  }

  PLAIT_INLINE static void decode_quad(const std::byte* from, int64_t run_bytes,
                                       const uint8_t* scales, Vec* to) {
    PLAIT_UNROLL
    for (int64_t run = 0; run < kQuad; ++run, from += run_bytes) {
      if constexpr (kFormat == WeightFormat::kBf16) {
        to[run] = _mm512_loadu_ps(from);
      } else if constexpr (kFormat == WeightFormat::kFp4) {
        to[run] = decode_e2m1_run(from, scales[run]);
      } else if (run % 2 == 0) {
        const __m512i for_zipping = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
        const __m512i codes = _mm512_permutexvar_epi64(for_zipping, _mm512_loadu_si512(from));
        const Pair both = decode_and_zip_e4m3(std::bit_cast<Bytes>(codes));
        to[run] = both.low;
        to[run + 1] = both.high;
      }
    }
  }

  [[gnu::noinline]] void decode_ragged(int64_t run, Vec* to, int64_t pitch) const {
    const int64_t bytes = (depth_ - run * kRun) * kRunBytes / kRun;
    const int64_t piece = kFormat == WeightFormat::kBf16 ? run_bytes_ : 64;
    for (int64_t row = 0; row < height_ && (bytes > 0 || run == 0); ++row) {
      const std::byte* const from = first_ + row * row_bytes_ + run * run_bytes();
      __m512i codes[kQuad * kRunBytes / 64];
      for (int64_t k = 0; k < std::ssize(codes); ++k) {
        codes[k] = _mm512_maskz_loadu_epi8(first_lanes(bytes - 64 * k), from + k * piece);
      }
      const __m128i scales = _mm_maskz_loadu_epi8(
          first_lanes(core::min(core::divide_up(bytes, kRunBytes), kQuad)), scales_of(row, run));
      decode_quad(reinterpret_cast<const std::byte*>(codes), kRunBytes,
                  reinterpret_cast<const uint8_t*>(&scales), to + row * pitch);
    }
  }

  const std::byte* first_ = nullptr;
  int64_t row_bytes_ = 0, run_bytes_ = 0, height_ = 0, depth_ = 0;
  const uint8_t* scales_ = kNoScales;
  int64_t scales_stride_ = 0;
};

// One tile of bf16 rows, as [run][word][row].
template <WeightFormat kFormat>
bool pack_for_tiles(const std::byte* const* rows, plait_dtype /*dtype*/, int64_t height,
                    int64_t depth, float* packed) {
  constexpr auto kOrder = table_of<Halves, uint16_t, 32>([](int k) { return k % 8 * 4 + k / 8; });
  for (int64_t first = 0; first < height; first += kLanes) {
    const int64_t count = core::min(height - first, kLanes);
    Vec runs[kLanes] = {};
    for (int64_t run = 0; run < runs_of(depth); ++run) {
      const __mmask32 present = first_lanes(depth - run * kRun);
      for (int64_t r = 0; r < count; ++r) {
        const auto values = std::bit_cast<Halves>(
            _mm512_maskz_loadu_epi16(present, rows[first + r] + run * sizeof(Vec)));
        runs[r] =
            kFormat == WeightFormat::kFp4 ? look_up(values, kOrder) : std::bit_cast<Vec>(values);
      }
      float* const to = packed + run * kLanes * height + first;
      if (height == 1) {
        store_one(to, runs[0]);
        continue;
      }
      for_each_transposed([&](int r) PLAIT_INLINE_LAMBDA { return runs + r; },
                          [&](int word, Vec values) PLAIT_INLINE_LAMBDA {
                            _mm512_mask_storeu_ps(to + word * height, first_lanes(count), values);
                          });
    }
  }
  return true;
}

}  // namespace plait::cpu::PLAIT_ISA
