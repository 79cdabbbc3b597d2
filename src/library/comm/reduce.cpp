// All-reduce and reduce-scatter, of an array or of a product.
//
// Three stages run a few tiles apart. Each rank puts its values of a tile in the exchange buffer.
// Each adds up one piece of all ranks'. In an all-reduce the pieces then go to everyone. A sum is
// made once, by one rank, so all get the same bits. With two levels, each host first adds up its
// own ranks' values of every piece, and only those sums cross to the pieces' owners.
#include "comm/collectives.h"
#include "comm/matrix.h"
#include "comm/partial_product.h"
#include "comm/plan.h"
#include "cpu/dispatch.h"
#include "cpu/plan.h"
#include "cpu/staging.h"

namespace plait::comm {
namespace {

class Reduction {
 public:
  Reduction(const Call& call, Group& group, const core::Context& context)
      : call_(call),
        group_(group),
        context_(context),
        levels_(group.links().levels),
        ranks_(group.size()),
        rows_(rows_of(call)),
        columns_(columns_of(call)),
        lag_(context.plan.lag),
        dtype_(call.b ? PLAIT_FP32 : call.x.dtype),
        size_(core::size_of(dtype_)),
        is_scattered_(call.pattern == Pattern::kReduceScatter),
        x_(call.x, call.b ? call.x.shape[-1] : columns_, context.executor),
        out_(call.out, columns_, context.executor) {
    if (rows_ * columns_ == 0) return;
    const core::Plan& plan = context.plan;
    const int64_t most_piece = group.scatter().most_piece_bytes() / (levels_.are_two() ? 4 : size_);
    if (is_scattered_) {
      width_ = std::min({plan.tile_columns, columns_, most_piece});
      height_ = std::min(
          {core::divide_up(plan.tile_rows, ranks_), length(share_of(0)), most_piece / width_});
      down_ = core::divide_up(length(share_of(0)), height_);
    } else {
      width_ = std::min({plan.tile_columns, columns_, most_piece * ranks_});
      height_ = std::min({plan.tile_rows, rows_, most_piece * ranks_ / width_});
      down_ = core::divide_up(rows_, height_);
    }
    across_ = core::divide_up(columns_, width_);
    context.record(&core::Plan::tile_rows, is_scattered_ ? height_ * ranks_ : height_);
    context.record(&core::Plan::tile_columns, width_);
    context.record(&core::Plan::lag, core::min(lag_, down_ * across_));
    takes_one_round_ = !is_scattered_ && !call.b && !levels_.are_two() &&
                       columns_ * size_ <= std::min(kMostBytesInOneRound, most_piece * size_);
    bias_ = cpu::as_fp32(call.bias, workspace_, context.executor);
  }

  void run() {
    const int64_t tiles = down_ * across_;
    const bool is_returned = !is_scattered_ && !takes_one_round_;
    for (int64_t step = 0; step < tiles + 2 * lag_; ++step) {
      const auto exists = [&](int64_t tile) { return tile >= 0 && tile < tiles; };
      if (step > 0 && exists(step)) group_.poll();
      if (exists(step)) contribute(step);
      if (exists(step) && levels_.are_two()) add_up_host(step);
      if (exists(step - lag_)) add_up(step - lag_, is_returned);
      if (exists(step - 2 * lag_) && is_returned) collect(step - 2 * lag_);
    }
  }

 private:
  // The rows that a rank gets from a reduce-scatter.
  [[nodiscard]] Range share_of(int rank) const {
    const int64_t unit = rows_ / call_.x.shape[0];
    const Range share = core::share_of(call_.x.shape[0], ranks_, rank);
    return {share.begin * unit, share.end * unit};
  }

  // In a reduce-scatter, a tile has some rows of each rank's share. This is `rank`'s.
  [[nodiscard]] Tile tile_of(int64_t index, int rank) const {
    const Range all = is_scattered_ ? share_of(rank) : Range{0, rows_};
    const int64_t first = core::min(all.begin + index / across_ * height_, all.end);
    return {core::up_to(first, height_, all.end),
            core::up_to(index % across_ * width_, width_, columns_)};
  }

  // The values of the exchange buffer that `rank` adds up.
  [[nodiscard]] Range piece_of(int64_t index, int rank) const {
    const Tile tile = tile_of(index, rank);
    if (takes_one_round_) return {0, tile.count()};
    if (!is_scattered_) return core::share_of(tile.count(), ranks_, rank, 16);
    const int64_t start = (down_ == 1 ? tile.rows.begin : rank * height_) * length(tile.columns);
    return {start, start + tile.count()};
  }

  // The same, as values of that rank's tile.
  [[nodiscard]] Range values_of(int64_t index, int rank) const {
    return is_scattered_ ? Range{0, tile_of(index, rank).count()} : piece_of(index, rank);
  }

  // A rank's own piece of an array need not pass through the buffer.
  [[nodiscard]] const std::byte* own_piece(int64_t index) const {
    if (call_.b || takes_one_round_) return nullptr;
    return x_.run_of(tile_of(index, group_.rank()), values_of(index, group_.rank()));
  }

  void multiply(const Tile& tile, std::byte* to) const {
    if (call_.multiply != nullptr)
      return call_.multiply(call_.state, tile.columns, reinterpret_cast<float*>(to));
    const int64_t rows = length(tile.rows);
    const int64_t depth = call_.b.shape[0];
    const Tile inputs = {tile.rows, {0, depth}};
    core::Workspace workspace;
    std::optional<core::View> a = x_.view_of(inputs);
    if (!a) {
      std::byte* const copy = workspace.bytes(inputs.count() * core::size_of(call_.x.dtype));
      x_.read(inputs, {0, inputs.count()}, copy);
      a = core::dense_view(copy, call_.x.dtype, {rows, depth});
    }
    partial_product(call_, *a, tile.columns, to, group_, context_);
  }

  void contribute(int64_t index) {
    std::byte* const slot = group_.scatter().open();
    if (call_.b &&
        (!is_scattered_ || down_ == 1)) {  // the rows are adjacent, so one product serves
      const Tile tile = tile_of(index, 0);
      multiply(is_scattered_ ? Tile{{0, rows_}, tile.columns} : tile, slot);
    } else {
      for (int rank = 0; rank < (takes_one_round_ ? 1 : ranks_); ++rank) {
        std::byte* const to = slot + piece_of(index, rank).begin * size_;
        if (call_.b) {
          multiply(tile_of(index, rank), to);
        } else if (rank != group_.rank() || own_piece(index) == nullptr) {
          x_.read(tile_of(index, rank), values_of(index, rank), to);
        }
      }
    }
    levels_.are_two() ? group_.scatter().publish(pieces_in(index, 0), Route::kNone)
                      : group_.scatter().publish(pieces_in(index, size_));
  }

  // The bytes of each rank's piece, for values of `size` bytes.
  [[nodiscard]] std::function<Range(int)> pieces_in(int64_t index, int64_t size) const {
    return [this, index, size](int rank) {
      const Range piece = piece_of(index, rank);
      return Range{piece.begin * size, piece.end * size};
    };
  }

  // For this rank's own piece, and those of the ranks whose relay it is.
  void add_up_host(int64_t index) {
    const int rank = group_.rank();
    const Range host = levels_.host_of(rank);
    const std::span<const std::byte*> slots = group_.scatter().receive();
    std::byte* const sums = group_.host_sums().open();
    std::vector<const std::byte*> pieces(length(host));
    for (int owner = 0; owner < ranks_; ++owner) {
      if (levels_.relay(rank, owner) != rank) continue;
      const Range piece = piece_of(index, owner);
      for (int64_t peer = host.begin; peer < host.end; ++peer)
        pieces[peer - host.begin] = slots[peer] + piece.begin * size_;
      if (owner == rank && own_piece(index) != nullptr)
        pieces[rank - host.begin] = own_piece(index);
      sum({pieces.data(), static_cast<int>(pieces.size()), dtype_, sums + piece.begin * 4,
           PLAIT_FP32},
          {}, piece, nullptr);
    }
    group_.scatter().release();
    group_.host_sums().publish(pieces_in(index, 4), Route::kFromRelays);
  }

  // Waits for the ranks' or the hosts' values of this rank's piece. The job lacks only its `to`.
  cpu::SumJob receive_terms(int64_t index, Channel& channel) const {
    const std::span<const std::byte*> pieces = channel.receive();
    if (!levels_.are_two()) {
      if (const std::byte* const own = own_piece(index)) pieces[group_.rank()] = own;
      return {pieces.data(), ranks_, dtype_, nullptr, call_.out.dtype};
    }
    int hosts = 0;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (levels_.relay(peer, group_.rank()) == peer) pieces[hosts++] = pieces[peer];
    }
    return {pieces.data(), hosts, PLAIT_FP32, nullptr, call_.out.dtype, levels_.places().data()};
  }

  void add_up(int64_t index, bool is_returned) {
    Channel& channel = levels_.are_two() ? group_.host_sums() : group_.scatter();
    cpu::SumJob job = receive_terms(index, channel);
    Tile tile = tile_of(index, group_.rank());
    const Range values = values_of(index, group_.rank());
    if (is_returned) {
      job.to = group_.gather().open();
      sum(job, tile, values, bias_);
      group_.gather().publish_to_all(length(piece_of(index, 0)) * core::size_of(call_.out.dtype));
      out_.write(tile, values, group_.gather().last_published());  // while it is still in cache
    } else {
      const int64_t skipped = is_scattered_ ? share_of(group_.rank()).begin : 0;
      tile.rows = {tile.rows.begin - skipped, tile.rows.end - skipped};
      std::byte* const run = out_.run_of(tile, values);
      core::Workspace workspace;
      job.to = run != nullptr ? run : workspace.bytes(length(values) * 4);
      sum(job, tile, values, bias_);
      if (run == nullptr) out_.write(tile, values, job.to);
    }
    channel.release();
  }

  void sum(const cpu::SumJob& job, const Tile& tile, Range values, const float* bias) const {
    if (length(values) == 0) return;
    const auto sum_ranks = cpu::kernels().sum_ranks;
    const int64_t workers = cpu::workers_for(length(values) * size_ * job.ranks, context_.executor);
    context_.executor.for_each(workers, workers, [&](int64_t task, int64_t /*worker*/) {
      const Range share = core::share_of(length(values), workers, task, 32);
      if (bias == nullptr) return sum_ranks(job, share, nullptr);
      tile.for_each_run({values.begin + share.begin, values.begin + share.end},
                        [&](int64_t /*row*/, Range columns, int64_t index) {
                          const int64_t first = index - values.begin;
                          sum_ranks(job, {first, first + length(columns)}, bias + columns.begin);
                        });
    });
  }

  void collect(int64_t index) {
    const std::span<const std::byte*> pieces = group_.gather().receive();
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != group_.rank())
        out_.write(tile_of(index, rank), values_of(index, rank), pieces[rank]);
    }
    group_.gather().release();
  }

  const Call& call_;
  Group& group_;
  const core::Context& context_;
  const Levels& levels_;
  int ranks_;
  int64_t rows_, columns_, lag_;
  plait_dtype dtype_;  // of what is exchanged
  int64_t size_;
  bool is_scattered_;
  bool takes_one_round_ = false;
  Matrix x_, out_;
  int64_t height_ = 0, width_ = 0;  // of a tile
  int64_t down_ = 0, across_ = 0;
  core::Workspace workspace_;
  const float* bias_ = nullptr;
};

}  // namespace

void reduce(const Call& call, Group& group, const core::Context& context) {
  Reduction(call, group, context).run();
}

}  // namespace plait::comm
