// `linear` on AMX. Weights are decoded into the first-level cache, 32 rows at a time.
#pragma once

#include "cpu/kernels/linear/amx/totals.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int64_t kTileBlockRuns = 16;
inline constexpr int64_t kTileBlockStrips = 4;
// A K that is only a little longer than a block is not cut.
inline constexpr int64_t kMostTileBlockRuns = kTileBlockRuns + kQuad;
inline constexpr int64_t kDecodedPitch = kMostTileBlockRuns + 1;  // odd, to use every cache set

// An odd number of blocks, or the tiles' shares of one block would compete for the same cache sets.
inline int64_t packed_row_floats(int64_t depth) {
  const int64_t runs = runs_of(depth);
  return kLanes * (runs <= kMostTileBlockRuns
                       ? runs
                       : (core::divide_up(runs, kTileBlockRuns) | 1) * kTileBlockRuns);
}

// A block of K ends where the whole product has a multiple of four runs, so that it cuts no group.
PLAIT_INLINE Range block_of_runs(const LinearJob& job, int64_t run, int64_t most) {
  const int64_t late = job.runs - run <= most ? 0 : (run + job.weight.skipped_runs) % kQuad;
  return core::up_to(run, most - late, job.runs);
}

struct TileWorkspace {
  static int64_t floats(int64_t rows) {
    const int64_t tiles = kTileBlockStrips * core::divide_up(rows, kTileSide);
    return (sizeof(TileWorkspace) + tiles * sizeof(TileTotals)) / sizeof(float);
  }
  TileTotals* totals() { return reinterpret_cast<TileTotals*>(this + 1); }

  Vec decoded[kTileSide * kDecodedPitch];
  TileSums sums;
  StripScales scales;
};

// For one tile of activations, which is bound by memory or by decoding. The vector units decode
// the next four runs while the tile unit multiplies these.
template <WeightFormat kFormat, int kWidth>
[[gnu::noinline]] void multiply_one_tile(const LinearJob& job, int64_t rows, Range columns,
                                         TileWorkspace& own) {
  constexpr int kShare = kTileSide / kQuad / 2;
  const auto buffer_of = [&](int64_t run) { return own.decoded + (run & kQuad) * kTileSide; };
  for (int64_t column = columns.begin; column < columns.end; column += kTileSide) {
    const Range some = core::up_to(column, kTileSide, columns.end);
    const WeightStrip<kFormat> strip(job.weight, some);
    strip.decode(0, buffer_of(0), kQuad);
    typename WeightStrip<kFormat>::Cursor next = {};
    const Vec* a = nullptr;
    const float* b = job.packed;
    const auto decode_share = [&]() PLAIT_INLINE_LAMBDA {
      strip.template decode_rows<kShare>(next, kQuad);
    };
    const auto multiply = [&](int64_t run) PLAIT_INLINE_LAMBDA {
      if (run % kQuad == 0) {
        a = buffer_of(run);
        next = strip.start_quad(run + kQuad, buffer_of(run + kQuad), kQuad);
      }
      add_tile_products<false>(a++, kQuad * sizeof(Vec), b, 4 * rows, true, kWidth > kLanes,
                               decode_share);
      decode_share();
      b += rows * kLanes;
    };
    for (int64_t run = 0; run < job.runs;) {
      const Range runs = block_of_runs(job, run, StripScales::kMostRuns);
      run = runs.end;
      if (strip.needs_scales()) own.scales.read(job.weight, some, runs);
      add_runs_by_tiles<kWidth>(job, runs, strip.needs_scales() ? &own.scales : nullptr,
                                *own.totals(), own.sums, multiply);
    }
    store_totals<kWidth>(job, {0, rows}, column, own.totals()[0][0]);
  }
}

// For more. A block of K of all the activations stays in the second-level cache, and passes by
// each of several strips.
template <WeightFormat kFormat>
class TileGemm {
 public:
  TileGemm(const LinearJob& job, int64_t rows, TileWorkspace& own)
      : job_(job), rows_(rows), tiles_(core::divide_up(rows, kTileSide)), own_(own) {}

  void run(Range columns) {
    const int64_t block_runs = job_.runs <= kMostTileBlockRuns ? job_.runs : kTileBlockRuns;
    // Activations that fit the cache whole gain nothing from more strips.
    fits_ = rows_ * job_.runs * sizeof(Vec) <= kFittingBytes;
    const int64_t width = (fits_ ? 1 : kTileBlockStrips) * kTileSide;
    for (int64_t first = columns.begin; first < columns.end; first += width) {
      const Range block = core::up_to(first, width, columns.end);
      const Range next_block = core::up_to(block.end, width, columns.end);
      WeightStrip<kFormat> strips[kTileBlockStrips];
      for (Range runs = block_of_runs(job_, 0, block_runs); length(runs) > 0;
           runs = block_of_runs(job_, runs.end, block_runs)) {
        const bool is_last = runs.end == job_.runs;
        next_runs_ = block_of_runs(job_, is_last ? 0 : runs.end, block_runs);
        next_ = {job_.weight, is_last ? next_block : block, next_runs_,
                 WeightStrip<kFormat>::kRunBytes};
        const int64_t count = core::divide_up(length(block), kTileSide);
        fetches_ = core::divide_up(next_.fetches<1>(), count * tiles_ * length(runs));
        for (strip_ = 0; strip_ < count; ++strip_) {
          const Range some = core::up_to(first + strip_ * kTileSide, kTileSide, block.end);
          if (runs.begin == 0) strips[strip_] = {job_.weight, some};
          multiply_strip(strips[strip_], some, runs);
        }
      }
    }
  }

 private:
  static constexpr size_t kFittingBytes = 640 << 10;

  [[gnu::noinline]] void multiply_strip(WeightStrip<kFormat> strip, Range columns, Range runs) {
    for (int64_t run = runs.begin; run < runs.end; run += kQuad) {
      strip.decode(run, own_.decoded + run - runs.begin, kDecodedPitch);
    }
    if (strip.needs_scales()) own_.scales.read(job_.weight, columns, runs);
    const StripScales* const scales = strip.needs_scales() ? &own_.scales : nullptr;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      // With all of K in one block, a tile is finished before the next begins.
      TileTotals& totals = own_.totals()[length(runs) == job_.runs ? 0 : strip_ * tiles_ + tile];
      const Range rows = core::up_to(tile * kTileSide, kTileSide, rows_);
      length(rows) > kLanes ? multiply_tile<32>(rows, columns.begin, runs, scales, totals)
                            : multiply_tile<16>(rows, columns.begin, runs, scales, totals);
    }
  }

  template <int kWidth>
  [[gnu::noinline]] void multiply_tile(Range rows, int64_t column, Range runs,
                                       const StripScales* scales, TileTotals& totals) {
    constexpr int64_t kShare = kTileSide / kTileBlockStrips;  // lines of activations, for each run
    const int64_t height = length(rows);
    const float* const packed = job_.packed + rows.begin * packed_row_floats(job_.weight.depth);
    const float* coming =
        packed + (next_runs_.begin * height + strip_ * length(next_runs_) * kShare) * kLanes;
    const Vec* const decoded = own_.decoded - runs.begin;
    const int64_t fetches = fetches_;
    const bool fits = fits_;
    WeightPrefetcher next = next_;
    add_runs_by_tiles<kWidth>(job_, runs, scales, totals, own_.sums,
                              [&](int64_t run) PLAIT_INLINE_LAMBDA {
                                add_tile_products<true>(decoded + run, kDecodedPitch * sizeof(Vec),
                                                        packed + run * height * kLanes, 4 * height,
                                                        true, kWidth > kLanes, [] {});
                                for (int64_t k = fetches; k > 0; --k) next.fetch<1>();
                                for (int64_t k = 0; k < kShare && !fits; ++k, coming += kLanes)
                                  prefetch(coming);
                              });
    next_ = next;
    if (runs.end == job_.runs) store_totals<kWidth>(job_, rows, column, totals[0]);
  }

  const LinearJob& job_;
  int64_t rows_, tiles_;
  TileWorkspace& own_;
  bool fits_ = false;
  int64_t strip_ = 0;
  Range next_runs_{};
  WeightPrefetcher next_;
  int64_t fetches_ = 0;  // of weights, for each run
};

template <WeightFormat kFormat>
bool multiply_by_tiles(const LinearJob& job, int64_t rows, Range columns, float* workspace) {
  const TileRegisters registers(rows);
  auto& own = *reinterpret_cast<TileWorkspace*>(workspace);
  // What no product writes must not be subnormal, which is slow.
  if (rows > 1 && rows < kLanes) {
    std::memset(own.sums, 0, sizeof own.sums);
    std::memset(own.totals(), 0, sizeof(TileTotals));
  }
  if (rows == 1) {
    multiply_one_tile<kFormat, 1>(job, rows, columns, own);
  } else if (rows <= kLanes) {
    multiply_one_tile<kFormat, 16>(job, rows, columns, own);
  } else if (rows <= kTileSide) {
    multiply_one_tile<kFormat, 32>(job, rows, columns, own);
  } else {
    TileGemm<kFormat>(job, rows, own).run(columns);
  }
  return true;
}

template <WeightFormat kFormat>
inline constexpr LinearKernels kTileLinear = {kTileSide,
                                              packed_row_floats,
                                              TileWorkspace::floats,
                                              pack_for_tiles<kFormat>,
                                              multiply_by_tiles<kFormat>,
                                              nullptr};

}  // namespace plait::cpu::PLAIT_ISA
