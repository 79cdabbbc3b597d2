#include "runtime/loading/weights.h"

#include <cstring>
#include <mutex>
#include <numeric>

#include "cpu/launch.h"
#include "cpu/packed_weight.h"
#include "ops/operands.h"
#include "runtime/loading/quantise.h"
#include "runtime/rows.h"

namespace plait::runtime {
namespace {

using core::kRun;
using core::WeightFormat;
using cpu::kGroupColumns;

// A task's rows stay in the cache between reading and packing. Progress is reported for each wave.
constexpr int64_t kTaskBytes = 256 << 10;
constexpr int64_t kWaveBytesPerThread = 16 << 20;

int64_t bytes_of(int64_t values, WeightFormat format) {
  return core::divide_up(values * core::bits_of(format), 8);
}

Range columns_in_whole(const Matrix& part) {
  return {part.first_run * kRun, part.first_run * kRun + part.depth};
}

cpu::Scales describe_scales(const StoredMatrix& stored, Range columns) {
  const bool is_one_block = stored.block_columns >= stored.depth;
  return {.is_e8m0 = !core::is_storage_type(stored.scales.dtype),
          .blocks_across = core::divide_up(columns.end, stored.block_columns) -
                           columns.begin / stored.block_columns,
          // Rows that start inside a block are described by shorter blocks.
          .block_columns = std::gcd(stored.block_rows, stored.first_row),
          .block_runs = is_one_block ? core::round_up(cpu::runs_of(stored.depth), cpu::kQuadRuns)
                                     : stored.block_columns / kRun};
}

void read_codes(const StoredMatrix& stored, Range rows, Range columns, std::byte* to) {
  const int64_t whole = bytes_of(stored.depth, stored.format);
  const int64_t own = bytes_of(length(columns), stored.format);
  const int64_t first =
      (stored.first_row + rows.begin) * whole + bytes_of(columns.begin, stored.format);
  if (own == whole) return stored.codes.read(first, length(rows) * whole, to);
  for (int64_t row = 0; row < length(rows); ++row)
    stored.codes.read(first + row * whole, own, to + row * own);
}

// Fills in the scales of a part's `rows`. `grid` holds the stored ones, from row `first_stored` on.
void place_scales(const StoredMatrix& stored, const Matrix& part, Range rows, const std::byte* grid,
                  int64_t first_stored, std::byte* to) {
  const cpu::Scales& scales = part.scales;
  const int64_t size = core::size_of(stored.scales.dtype);
  const int64_t height = scales.block_columns;
  for (int64_t row = core::round_up(rows.begin, height); row < rows.end; row += height) {
    const int64_t down = (stored.first_row + row) / stored.block_rows - first_stored;
    const int64_t across = part.first_run * kRun / stored.block_columns;
    auto* const from =
        const_cast<std::byte*>(grid) + (down * stored.scales.shape[1] + across) * size;
    if (scales.is_e8m0) {
      std::memcpy(to, from, scales.row_bytes());
    } else {
      copy_row({from, stored.scales.dtype}, {to, PLAIT_FP32}, scales.blocks_across);
    }
    to += scales.row_bytes();
  }
}

// `from` has a part's `rows` along K, with a scale for each of them if those are to be packed.
void pack_groups(const Matrix& from, const Matrix& to, Range rows) {
  const cpu::ProductKernels& kernel = cpu::level_for_products(PLAIT_FP32).products;
  for (int64_t row = rows.begin; row < rows.end; row += kGroupColumns) {
    kernel.pack_codes(from, row - rows.begin, const_cast<std::byte*>(to.cell(row, 0)));
    if (!to.scales.is_packed) continue;
    kernel.pack_scales(
        from, row - rows.begin,
        const_cast<std::byte*>(to.scales.data) + row / kGroupColumns * to.scales.stride);
  }
}

}  // namespace

std::vector<const Matrix*> Weights::matrices(const StoredMatrix& stored,
                                             std::span<const Range> parts, Precision precision) {
  const bool is_quantised = stored.scales.dtype != PLAIT_NO_DTYPE;
  const bool narrows = quantize_ != PLAIT_KEEP_WEIGHTS && precision == Precision::kAsAsked;
  core::require(!narrows || !is_quantised, "quantize is ",
                quantize_ == PLAIT_QUANTIZE_FP8 ? "fp8" : "mxfp4", ", but ", stored.codes.name,
                " is quantised already");
  const WeightFormat format = !narrows                          ? stored.format
                              : quantize_ == PLAIT_QUANTIZE_FP8 ? WeightFormat::kFp8
                                                                : WeightFormat::kFp4;
  Order& order = orders_.emplace_back(Order{stored, {}});
  for (const Range columns : parts) {
    Matrix& matrix = matrices_.emplace_back(Matrix{nullptr,
                                                   format,
                                                   cpu::WeightLayout::kAlongK,
                                                   stored.rows,
                                                   length(columns),
                                                   0,
                                                   0,
                                                   0,
                                                   {},
                                                   columns.begin / kRun,
                                                   cpu::runs_of(stored.depth)});
    if (narrows && matrix.depth > 0)
      matrix.scales = {.is_e8m0 = true, .blocks_across = cpu::runs_of(matrix.depth)};
    if (is_quantised && matrix.depth > 0) matrix.scales = describe_scales(stored, columns);
    packed_bytes_ += cpu::packed_bytes(matrix);
    order.parts.push_back(&matrix);
  }
  return {order.parts.begin(), order.parts.end()};
}

const float* Weights::floats(const StoredArray& stored) {
  ops::require_dtype(stored.name.c_str(), stored.dtype);
  const int64_t count = stored.shape.product();
  std::vector<std::byte> raw(count * core::size_of(stored.dtype));
  stored.read(0, std::ssize(raw), raw.data());
  std::byte* const values = others_.emplace_back(core::allocate(4 * count)).get();
  copy_row({raw.data(), stored.dtype}, {values, PLAIT_FP32}, count);
  other_bytes_ += 4 * count;
  return reinterpret_cast<const float*>(values);
}

const int32_t* Weights::indices(const StoredArray& stored, int64_t limit) {
  ops::require_dtype(stored.name.c_str(), stored.dtype, {PLAIT_INT32, PLAIT_INT64});
  const int64_t count = stored.shape.product();
  std::vector<int32_t> words(count * core::size_of(stored.dtype) / 4);
  stored.read(0, 4 * std::ssize(words), reinterpret_cast<std::byte*>(words.data()));
  auto* const values =
      reinterpret_cast<int32_t*>(others_.emplace_back(core::allocate(4 * count)).get());
  for (int64_t k = 0; k < count; ++k) {
    int64_t value = words[k];
    if (stored.dtype == PLAIT_INT64) std::memcpy(&value, &words[2 * k], sizeof value);
    core::require(value >= 0 && value < limit, stored.name, " holds ", value, "; expected 0 to ",
                  limit - 1);
    values[k] = static_cast<int32_t>(value);
  }
  other_bytes_ += 4 * count;
  note_unread(4 * count);
  return values;
}

// Four areas, each of which can hold the rows as fp32.
int64_t Weights::workspace_bytes(const Order& order, int64_t rows) {
  return 4 * core::round_up(4 * (rows + 1) * order.stored.depth, core::kCacheLine);
}

void Weights::pack_rows(const Order& order, Range rows, std::byte* workspace) {
  const StoredMatrix& stored = order.stored;
  const int64_t area = workspace_bytes(order, length(rows)) / 4;
  std::byte *const raw = workspace, *const narrowed = raw + area;
  std::byte *const scales = narrowed + area, *const spare = scales + area;
  const Range columns = {columns_in_whole(*order.parts.front()).begin,
                         columns_in_whole(*order.parts.back()).end};
  read_codes(stored, rows, columns, raw);
  const int64_t first_scales = (stored.first_row + rows.begin) / stored.block_rows;
  if (stored.scales.dtype != PLAIT_NO_DTYPE) {
    const int64_t line = stored.scales.shape[1] * core::size_of(stored.scales.dtype);
    const int64_t end = core::divide_up(stored.first_row + rows.end, stored.block_rows);
    stored.scales.read(first_scales * line, (end - first_scales) * line, spare);
  }
  for (const Matrix* const part : order.parts) {
    Matrix from = *part;
    from.layout = cpu::WeightLayout::kAlongK;
    from.columns = length(rows);
    from.data = raw + bytes_of(part->first_run * kRun - columns.begin, stored.format);
    from.line_stride = bytes_of(length(columns), stored.format);
    from.scales.data = scales;
    from.scales.stride = from.scales.row_bytes();
    if (part->format != stored.format) {
      const int64_t line = bytes_of(part->depth, part->format);
      for (int64_t row = 0; row < length(rows); ++row) {
        copy_row({const_cast<std::byte*>(from.data) + row * from.line_stride, stored.codes.dtype},
                 {spare, PLAIT_FP32}, part->depth);
        quantise_row({reinterpret_cast<float*>(spare), static_cast<size_t>(part->depth)},
                     part->format, narrowed + row * line, scales + row * from.scales.stride);
      }
      from.data = narrowed;
      from.line_stride = line;
    } else if (const cpu::Scales& own = part->scales; own.data != nullptr) {
      std::byte* const in_place = const_cast<std::byte*>(own.data) +
                                  core::divide_up(rows.begin, own.block_columns) * own.stride;
      place_scales(stored, *part, rows, spare, first_scales, own.is_packed ? scales : in_place);
    }
    from.run_stride = cpu::run_bytes(from.format);
    from.group_stride = kGroupColumns * from.line_stride;
    pack_groups(from, *part, rows);
  }
}

void Weights::load(const std::function<void(int64_t, int64_t)>& progress,
                   const core::Executor& executor) {
  packed_ = core::allocate(packed_bytes_);
  for (const std::byte* next = packed_.get(); Matrix& matrix : matrices_) {
    matrix = cpu::as_packed(matrix, next);
    next += cpu::packed_bytes(matrix);
  }
  std::vector<std::pair<const Order*, Range>> tasks;
  int64_t most_bytes = 0, wave_bytes = 0, done = 0;
  const auto run_wave = [&] {
    const core::WorkerWorkspace workspace(executor.threads(), most_bytes / 4);
    std::exception_ptr failure;
    std::mutex failure_lock;
    const int64_t count = std::ssize(tasks), workers = core::min(executor.threads(), count);
    executor.for_each(count, workers, [&](int64_t task, int64_t worker) {
      const auto [order, rows] = tasks[cpu::spread(task, count, workers)];
      try {
        pack_rows(*order, rows, reinterpret_cast<std::byte*>(workspace[worker]));
      } catch (const std::exception&) {
        const std::scoped_lock lock(failure_lock);
        failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
    tasks.clear();
    progress(core::min(done += std::exchange(wave_bytes, 0), packed_bytes_), packed_bytes_);
  };
  progress(0, packed_bytes_);
  for (const Order& order : orders_) {
    const int64_t rows = order.stored.rows;
    const int64_t height = core::round_up(
        core::divide_up(kTaskBytes, bytes_of(order.stored.depth, order.stored.format)),
        kGroupColumns);
    int64_t bytes = 0;
    for (const Matrix* const part : order.parts) bytes += cpu::packed_bytes(*part);
    for (int64_t first = 0; first < rows; first += height) {
      const Range some = tasks.emplace_back(&order, core::up_to(first, height, rows)).second;
      most_bytes = std::max(most_bytes, workspace_bytes(order, length(some)));
      wave_bytes += core::divide_up(bytes * length(some), rows);
      if (wave_bytes >= kWaveBytesPerThread * executor.threads()) run_wave();
    }
  }
  run_wave();
  orders_ = {};
  core::release_workspaces();
}

}  // namespace plait::runtime
