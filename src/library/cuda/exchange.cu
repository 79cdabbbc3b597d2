// The collectives between the GPUs of one host. Every call ends with a barrier after its last read
// of a peer, so the next call starts with all slots free.
#include "cuda/exchange.h"

#include "cuda/backend.h"
#include "cuda/kernels/peers.h"
#include "cuda/staging.h"

namespace plait::cuda {
namespace {

using core::divide_up;
using core::Pattern;
using core::Range;
using core::View;

struct Tile {
  Range rows, columns;
};

View part_of(const View& matrix, const Tile& tile) { return matrix.part(tile.rows, tile.columns); }

class Exchange {
 public:
  Exchange(const core::CollectiveCall& call, const Connection& connection, uint64_t digest,
           const core::Context& context)
      : call_(call),
        connection_(connection),
        barrier_(connection.barrier),
        context_(context),
        side_context_{context.executor, connection.side_stream},
        main_(call.x.device, context),
        side_(call.x.device, side_context_) {
    barrier_.digest = digest;
  }
  // Whatever has failed, the caller's stream must outlast the other's use of its memory.
  ~Exchange() {
    cudaEventRecord(connection_.handover, side_.stream());
    cudaStreamWaitEvent(main_.stream(), connection_.handover, 0);
  }
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  void run() {
    const View x = as_matrix(call_.x, false);
    const View out = as_matrix(call_.out, true);
    follow(side_, main_);
    call_.pattern == Pattern::kAllGather ? gather(x, out) : reduce(x, out);
    follow(main_, side_);
    for (const auto& [from, to] : staged_outputs_) copy_array(from, to, main_);
  }

 private:
  [[nodiscard]] int ranks() const { return barrier_.ranks; }

  // The rows that a rank has, of a matrix whose array had `first_axis` as its first size.
  [[nodiscard]] Range share_of(int rank, const View& matrix, int64_t first_axis) const {
    const Range share = core::share_of(first_axis, ranks(), rank);
    const int64_t unit = matrix.shape[0] / std::max<int64_t>(first_axis, 1);
    return {share.begin * unit, share.end * unit};
  }

  View as_matrix(const View& view, bool is_output) {
    const int axes = call_.b ? view.rank() - 1 : call_.pattern == Pattern::kAllReduce ? 0 : 1;
    const core::Shape shape = {view.shape.first(axes).product(), view.shape.from(axes).product()};
    const std::optional<int64_t> down = view.flat_stride(0, axes);
    const std::optional<int64_t> across = view.flat_stride(axes, view.rank());
    if (down && across && view.is_aligned())
      return {view.name, view.data, view.dtype, shape, {*down, *across}, view.device};
    const View copy =
        dense(main_.bytes(view.count() * core::size_of(view.dtype)), view.dtype, view.shape);
    if (is_output) {
      staged_outputs_.emplace_back(copy, view);
    } else {
      copy_array(view, copy, main_);
    }
    return dense(copy.data, view.dtype, shape);
  }

  [[nodiscard]] View dense(std::byte* data, plait_dtype dtype, const core::Shape& shape,
                           int64_t stride = 0) const {
    View view = core::dense_view(data, dtype, shape, stride);
    view.device = call_.x.device;
    return view;
  }

  // Where `piece` of `tile` lies in one of a rank's slots.
  [[nodiscard]] View in_slot(int rank, int64_t slot, plait_dtype dtype, const Tile& tile,
                             const Tile& piece) const {
    const auto within = [](Range part, Range whole) {
      return Range{part.begin - whole.begin, part.end - whole.begin};
    };
    return dense(connection_.slot(rank, slot), dtype, {length(tile.rows), length(tile.columns)},
                 core::round_up(length(tile.columns), kPack))
        .part(within(piece.rows, tile.rows), within(piece.columns, tile.columns));
  }

  void follow(const Queue& later, const Queue& earlier) const {
    earlier.record(connection_.handover);
    later.await(connection_.handover);
  }

  void barrier() {
    side_.launch(barrier_kernel, {.blocks = 1, .threads = kWarp}, barrier_);
    ++barrier_.digest;
  }

  void reduce(const View& x, const View& out);
  void add_up(int64_t step, const Tile& tile, const Tile& piece, const Numbers& bias,
              const View& to) const;
  void gather(const View& x, const View& out);

  const core::CollectiveCall& call_;
  const Connection& connection_;
  BarrierJob barrier_;
  const core::Context& context_;
  core::Context side_context_;
  Queue main_, side_;  // only the first may borrow memory
  std::vector<std::pair<View, View>> staged_outputs_;
};

// In each step a tile is computed, the ranks pass a barrier, each adds up its piece of that tile,
// and in an all-reduce each fetches the pieces of the tile before. So once a barrier is over,
// nobody reads the slots of the step before it.
void Exchange::reduce(const View& x, const View& out) {
  const bool is_scattered = call_.pattern == Pattern::kReduceScatter;
  const plait_dtype dtype = call_.b ? PLAIT_FP32 : x.dtype;
  const int64_t rows = x.shape[0];
  const int64_t columns = call_.b ? call_.b.shape[1] : x.shape[1];
  if (rows * columns == 0) return;
  const core::Plan& plan = context_.plan;
  const int64_t most_values = kSlotBytes / core::size_of(dtype);
  const int64_t width = std::min(
      {core::round_up(plan.tile_columns, kPack), core::round_up(columns, kPack), most_values});
  const int64_t height = std::min({plan.tile_rows, rows, most_values / width});
  const int64_t across = divide_up(columns, width);
  const int64_t tiles = divide_up(rows, height) * across;
  context_.record(&core::Plan::tile_rows, height);
  context_.record(&core::Plan::tile_columns, width);
  context_.record(&core::Plan::lag, core::min(plan.lag, tiles));

  const Numbers bias = Staging(main_, 0).read_numbers(call_.bias);
  const auto tile_at = [&](int64_t step) {
    return Tile{core::up_to(step / across * height, height, rows),
                core::up_to(step % across * width, width, columns)};
  };
  const auto piece_of = [&](Tile tile, int rank) {
    const auto cut = [&](Range& range, int64_t unit) {
      const Range share = core::share_of(length(range), ranks(), rank, unit);
      range = {range.begin + share.begin, range.begin + share.end};
    };
    if (is_scattered) {
      const Range own = share_of(rank, x, call_.x.shape[0]);
      tile.rows = {std::clamp(own.begin, tile.rows.begin, tile.rows.end),
                   std::clamp(own.end, tile.rows.begin, tile.rows.end)};
    } else {
      length(tile.rows) >= ranks() ? cut(tile.rows, 1) : cut(tile.columns, kPack);
    }
    return tile;
  };
  const auto result_of = [&](int64_t step, int rank) {
    return in_slot(rank, kSumSlots + step % kResultSlots, out.dtype, tile_at(step),
                   piece_of(tile_at(step), rank));
  };
  const auto collect = [&](int64_t step) {
    for (int k = 0; k < ranks(); ++k) {
      const int rank =
          (barrier_.rank + k) % ranks();  // so that no link is asked for by all at once
      copy_array(result_of(step, rank), part_of(out, piece_of(tile_at(step), rank)), side_);
    }
  };

  for (int64_t step = 0; step < tiles; ++step) {
    const Tile tile = tile_at(step);
    const View slot = in_slot(barrier_.rank, step % kSumSlots, dtype, tile, tile);
    if (step > plan.lag) main_.await(connection_.met[(step - plan.lag) % kSumSlots]);
    if (call_.b) {
      matmul({x.part(tile.rows, {0, x.shape[1]}),
              call_.b.part({0, x.shape[1]}, tile.columns),
              {},
              slot,
              columns},
             context_);
    } else {
      copy_array(part_of(x, tile), slot, main_);
    }
    follow(side_, main_);
    barrier();
    side_.record(connection_.met[step % kSumSlots]);
    const Tile piece = piece_of(tile, barrier_.rank);
    const int64_t skipped = is_scattered ? share_of(barrier_.rank, x, call_.x.shape[0]).begin : 0;
    add_up(step, tile, piece, bias,
           is_scattered
               ? out.part({piece.rows.begin - skipped, piece.rows.end - skipped}, piece.columns)
               : result_of(step, barrier_.rank));
    if (!is_scattered && step > 0) collect(step - 1);
  }
  barrier();
  if (is_scattered) return;
  collect(tiles - 1);
  barrier();
}

void Exchange::add_up(int64_t step, const Tile& tile, const Tile& piece, const Numbers& bias,
                      const View& to) const {
  const plait_dtype dtype = call_.b ? PLAIT_FP32 : call_.x.dtype;
  SumJob job = {.sources = {},
                .ranks = ranks(),
                .rows = length(piece.rows),
                .columns = length(piece.columns),
                .stride = core::round_up(length(tile.columns), kPack),
                .bias = bias.from(piece.columns.begin),
                .out = {to.data, to.dtype, to.strides[0], to.strides[1]},
                .has_aligned_out = has_aligned_rows(to)};
  for (int rank = 0; rank < ranks(); ++rank)
    job.sources[rank] = in_slot(rank, step % kSumSlots, dtype, tile, piece).data;
  core::with_type(dtype, [&]<class T>() {
    side_.launch(sum_kernel<T>, grid_for(job.rows * divide_up(job.columns, kPack)), job);
  });
}

// In each step every rank shows a tile of its rows, and fetches the others'. One rank's rows are
// multiplied while the next one's travel.
void Exchange::gather(const View& x, const View& out) {
  // Fewer rows than this are multiplied all at once, or they would not fill the GPU.
  constexpr int64_t kLeastRowsAlone = 512;
  const int64_t columns = x.shape[1];
  const View whole = !call_.b ? out
                     : call_.gathered
                         ? as_matrix(call_.gathered, true)
                         : dense(main_.bytes(out.shape[0] * columns * core::size_of(x.dtype)),
                                 x.dtype, {out.shape[0], columns});
  follow(side_, main_);
  const auto rows_of = [&](int rank) { return share_of(rank, out, call_.out.shape[0]); };
  const auto multiply = [&](Range rows) {
    follow(main_, side_);
    matmul({whole.part(rows, {0, columns}), call_.b, call_.bias, out.part(rows, {0, out.shape[1]})},
           context_);
  };
  const int64_t tallest = columns > 0 ? length(rows_of(0)) : 0;
  const int64_t most_values = kSlotBytes / core::size_of(x.dtype);
  const int64_t width = std::clamp<int64_t>(core::round_up(columns, kPack), 1, most_values);
  const int64_t height =
      std::min({divide_up(context_.plan.tile_rows, ranks()), tallest, most_values / width});
  const bool multiplies_tiles = call_.b && (height < tallest || tallest >= kLeastRowsAlone);
  context_.record(&core::Plan::tile_rows, height * ranks());

  int64_t step = 0;
  for (int64_t top = 0; top < tallest; top += height) {
    for (int64_t left = 0; left < columns; left += width, ++step) {
      const auto tile_of = [&](int rank) {
        const int64_t count = length(rows_of(rank));
        return Tile{core::up_to(core::min(top, count), height, count),
                    core::up_to(left, width, columns)};
      };
      const auto slot_of = [&](int rank) {
        return in_slot(rank, step % 2, x.dtype, tile_of(rank), tile_of(rank));
      };
      copy_array(part_of(x, tile_of(barrier_.rank)), slot_of(barrier_.rank), side_);
      for (int k = 0; k < ranks(); ++k) {
        if (k == 1) barrier();  // its own rows need not wait
        const int rank = (barrier_.rank + k) % ranks();
        const Tile tile = tile_of(rank);
        const Range rows = {rows_of(rank).begin + tile.rows.begin,
                            rows_of(rank).begin + tile.rows.end};
        copy_array(slot_of(rank), whole.part(rows, tile.columns), side_);
        if (multiplies_tiles && tile.columns.end == columns) multiply(rows);
      }
    }
  }
  if (call_.b && !multiplies_tiles) multiply({0, out.shape[0]});
  barrier();
}

}  // namespace

void run_collective(const core::CollectiveCall& call, const Connection& connection, uint64_t digest,
                    const core::Context& context) {
  Exchange(call, connection, digest, context).run();
}

}  // namespace plait::cuda
