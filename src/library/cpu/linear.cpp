// Launches `linear`: packs each expert's rows, and shares out the columns of its product.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/expert_rows.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {
namespace {

// Rows are packed this many at a time, so that memory does not grow with the batch.
constexpr int64_t kMostPackedFloats = 3 << 20;
// Decoding a weight costs about as much as multiplying this many rows by it.
constexpr int64_t kRowsOfDecoding = 4;

Slices slices_of(const core::Weight& weight) {
  const int64_t runs = runs_of(weight.depth);
  const int64_t whole_runs = runs_of(weight.whole_depth);
  Slices slices = {kSlices, {}};
  auto& firsts = slices.first_runs;
  for (int slice = 0; slice < kSlices; ++slice) {
    firsts[slice] =
        std::clamp<int64_t>(slice * whole_runs / kSlices - weight.first_column / kRun, 0, runs);
  }
  firsts[kSlices] = runs;
  while (slices.count > 1) {
    const int half = slices.count / 2;
    if (firsts[half] == 0) {
      std::shift_left(firsts.begin(), firsts.end(), half);
    } else if (firsts[half] < runs) {
      break;
    }
    slices.count = half;
  }
  return slices;
}

class LinearLaunch {
 public:
  LinearLaunch(const core::LinearCall& call, const core::View& out, const core::Context& context)
      : context_(context),
        executor_(context.executor),
        rows_(call),
        weights_(call.weight, executor_),
        x_(call.x, executor_),
        out_(out),
        columns_(out.shape[-1]),
        depth_(call.weight.depth),
        runs_(runs_of(depth_)),
        slices_(slices_of(call.weight)),
        slice_of_run_(reinterpret_cast<uint8_t*>(workspace_.bytes(padded_runs(depth_)))) {
    for (int slice = 0; slice < slices_.count; ++slice) {
      std::fill(slice_of_run_ + slices_.first_runs[slice], slice_of_run_ + padded_runs(depth_),
                slice);
    }
    if (call.bias) {
      bias_ = workspace_.floats(call.bias.count());
      copy_array(call.bias, core::dense_view(bias_, PLAIT_FP32, call.bias.shape), executor_);
    }
    for (const int64_t row : rows_.of(-1)) {
      std::memset(row_of(out_, row), 0, columns_ * core::size_of(out_.dtype));
    }
  }

  // Returns false if the kernels decline some value.
  bool run(const LinearKernels& kernel) {
    const int64_t row_floats = kernel.row_floats(depth_);
    const int64_t most_rows = std::max(kMostPackedFloats / row_floats, kernel.tile_rows);
    std::vector<Piece> slab;
    int64_t slab_rows = 0;
    for (int64_t expert = 0; expert < rows_.experts(); ++expert) {
      const std::span<const int64_t> rows = rows_.of(expert);
      const int64_t pieces = pieces_for(std::ssize(rows), most_rows, kernel.tile_rows);
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const Range some = core::share_of(std::ssize(rows), pieces, piece, kernel.tile_rows);
        if (slab_rows + length(some) > most_rows) {
          if (!run_slab(slab, slab_rows, kernel)) return false;
          slab.clear();
          slab_rows = 0;
        }
        slab.push_back({expert, rows.subspan(some.begin, length(some)), slab_rows});
        slab_rows += length(some);
      }
    }
    return slab.empty() || run_slab(slab, slab_rows, kernel);
  }

 private:
  // Some of an expert's rows, and the tasks that end with theirs.
  struct Piece {
    int64_t expert;
    std::span<const int64_t> rows;
    int64_t first_row;  // in the slab
    int64_t tiles_end = 0, shares_end = 0;
  };

  static std::byte* row_of(const core::View& view, int64_t row) {
    return view.locate(row, view.rank() - 1);
  }

  // A narrow product has too few columns for the threads, so its rows are cut too.
  [[nodiscard]] int64_t pieces_for(int64_t rows, int64_t most_rows, int64_t tile_rows) const {
    const int64_t tiles = core::divide_up(rows, tile_rows);
    const int64_t needed =
        core::divide_up(tiles, core::min(most_rows, kMostLinearRows) / tile_rows);
    if (const int64_t asked = context_.plan.block_rows)
      return std::max(needed, core::divide_up(tiles, core::divide_up(asked, tile_rows)));
    const int64_t across = core::divide_up(columns_, 128) * rows_.experts();
    return std::max(needed, core::min(core::divide_up(executor_.threads(), across), tiles / 2));
  }

  // Calls body(piece, index, count, worker) for each task, which is one of the piece's `count`.
  template <class Body>
  bool for_each_task(const std::vector<Piece>& slab, int64_t Piece::* end, int64_t workers,
                     const Body& body) const {
    std::atomic<bool> is_done = true;
    executor_.for_each(slab.back().*end, workers, [&](int64_t task, int64_t worker) {
      const auto piece = std::ranges::upper_bound(slab, task, {}, end);
      const int64_t first = piece == slab.begin() ? 0 : piece[-1].*end;
      if (is_done.load(std::memory_order_relaxed) &&
          !body(*piece, task - first, (*piece).*end - first, worker)) {
        is_done.store(false, std::memory_order_relaxed);
      }
    });
    return is_done;
  }

  bool run_slab(std::vector<Piece>& slab, int64_t rows, const LinearKernels& kernel) const {
    const int64_t row_floats = kernel.row_floats(depth_);
    const auto cost = static_cast<double>(rows + kRowsOfDecoding * std::ssize(slab));
    const double work = cost * static_cast<double>(columns_ * runs_ * kRun);
    const core::Plan& plan = context_.plan;
    const int64_t workers =
        core::min(core::knob_or(plan.workers, static_cast<int64_t>(std::clamp<double>(
                                                  work / (1 << 18), 1, PLAIT_MAX_THREADS))),
                  executor_.threads());
    // Long calls get several tasks for each worker, so that a slowed core does less of them.
    const double tasks =
        static_cast<double>(workers) *
        std::clamp(std::floor(work / static_cast<double>(workers << 24)), 1.0, 16.0);
    int64_t tallest = 0;
    for (int64_t tiles = 0, shares = 0; Piece& piece : slab) {
      const int64_t height = std::ssize(piece.rows);
      const int64_t wanted =
          plan.block_columns > 0
              ? core::divide_up(columns_, plan.block_columns)
              : std::lround(tasks * static_cast<double>(height + kRowsOfDecoding) / cost);
      piece.tiles_end = tiles += core::divide_up(height, kernel.tile_rows);
      piece.shares_end = shares +=
          std::clamp<int64_t>(wanted, 1, core::divide_up(columns_, column_unit(height, workers)));
      tallest = std::max(tallest, height);
    }

    context_.record(&Plan::block_rows, tallest);
    context_.record(&Plan::block_columns,
                    core::round_up(core::divide_up(columns_, slab[0].shares_end), 32));
    context_.record(&Plan::workers, workers);

    core::Workspace workspace;
    float* const packed = workspace.floats(rows * row_floats);
    auto* const sources =
        reinterpret_cast<std::byte**>(workspace.bytes(2 * rows * int64_t{sizeof(std::byte*)}));
    std::byte** const targets = sources + rows;
    const auto pack = [&](const Piece& piece, int64_t tile, int64_t /*tiles*/, int64_t /*worker*/) {
      const Range some =
          core::up_to(tile * kernel.tile_rows, kernel.tile_rows, std::ssize(piece.rows));
      for (int64_t r = some.begin; r < some.end; ++r) {
        sources[piece.first_row + r] = row_of(x_.view, rows_.source_of(piece.rows[r]));
        targets[piece.first_row + r] = row_of(out_, piece.rows[r]);
      }
      const int64_t first = piece.first_row + some.begin;
      return kernel.pack(sources + first, x_.view.dtype, length(some), depth_,
                         packed + first * row_floats);
    };
    const WorkerWorkspace own(workers, kernel.workspace_floats(tallest));
    const auto multiply = [&](const Piece& piece, int64_t share, int64_t shares, int64_t worker) {
      const LinearJob job = {weights_.of(piece.expert),
                             runs_,
                             slices_,
                             slice_of_run_,
                             packed + piece.first_row * row_floats,
                             targets + piece.first_row,
                             out_.dtype,
                             bias_ == nullptr ? nullptr : bias_ + piece.expert * columns_};
      const int64_t height = std::ssize(piece.rows);
      return kernel.multiply(job, height,
                             core::share_of(columns_, shares, share, column_unit(height, workers)),
                             own[worker]);
    };
    return for_each_task(slab, &Piece::tiles_end, workers_for(rows * row_floats * 2, executor_),
                         pack) &&
           for_each_task(slab, &Piece::shares_end, workers, multiply);
  }

  // Many rows are read again for each block of columns, so they get whole blocks if there are
  // enough.
  [[nodiscard]] int64_t column_unit(int64_t height, int64_t workers) const {
    return context_.plan.block_columns == 0 && height > 16 &&
                   columns_ >= 4 * kLinearBlockColumns * workers
               ? kLinearBlockColumns
               : 32;
  }

  const core::Context& context_;
  const core::Executor& executor_;
  core::Workspace workspace_;
  ExpertRows rows_;
  ExpertWeights weights_;
  AdjacentRows x_;
  const core::View& out_;
  int64_t columns_, depth_, runs_;
  Slices slices_;
  uint8_t* slice_of_run_;
  float* bias_ = nullptr;
};

}  // namespace

void linear(const core::LinearCall& call, const core::Context& context) {
  if (call.out.count() == 0) return;
  const AdjacentRows out(call.out, context.executor, false);
  LinearLaunch launch(call, out.view, context);
  const auto format = static_cast<size_t>(call.weight.format);
  const LinearKernels& on_pairs = product_kernels(call.x.dtype).bf16_linear[format];
  if (call.x.dtype != PLAIT_BF16 || on_pairs.multiply == nullptr || !launch.run(on_pairs)) {
    launch.run(kernels().linear[format]);
  }
  if (out.view.data != call.out.data) copy_array(out.view, call.out, context.executor);
}

}  // namespace plait::cpu
