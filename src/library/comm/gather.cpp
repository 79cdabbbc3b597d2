// All-gather, alone or in front of a matmul.
#include <algorithm>

#include "comm/collectives.h"
#include "comm/matrix.h"
#include "comm/plan.h"
#include "comm/slices.h"
#include "cpu/backend.h"

namespace plait::comm {
namespace {

class Gathering {
 public:
  Gathering(const Call& call, Group& group, const core::Context& context)
      : call_(call),
        plan_(context.plan),
        group_(group),
        context_(context),
        first_axis_(call.out.shape[0]),
        unit_(call.b ? call.x.shape.first(call.x.rank() - 1).from(1).product() : 1),
        columns_(call.b ? call.x.shape[-1] : columns_of(call)),
        size_(core::size_of(call.x.dtype)),
        most_piece_(group.gather().most_piece_bytes() / size_),
        tallest_(length(share_of(0))),
        x_(call.x, columns_, context.executor) {}

  void run() {
    if (!call_.b) {
      const Matrix out(call_.out, columns_, context_.executor);
      const int64_t width = std::min({plan_.tile_columns, columns_, most_piece_});
      if (width > 0) copy_rows({0, tallest_}, height_for(width), width, out, false);
      return;
    }
    const Matrix out(call_.out, call_.b.shape[1], context_.executor);
    const int64_t height = height_for(std::max<int64_t>(columns_, 1));
    context_.record(&core::Plan::tile_rows, core::min(height, tallest_) * group_.size());
    context_.record(&core::Plan::lag, height < tallest_ ? plan_.lag : 1);
    // A few rows are multiplied all at once, so that b is read only once.
    const bool is_short = height >= tallest_ && tallest_ < cpu::kMostTaskRows / 4;
    if (is_short || height == 0 || columns_ == 0) {
      multiply_copies(out, std::max<int64_t>(height, 1));
    } else {
      multiply_in_buffers(out, height);
    }
  }

 private:
  [[nodiscard]] Range share_of(int rank) const {
    const Range share = core::share_of(first_axis_, group_.size(), rank);
    return {share.begin * unit_, share.end * unit_};
  }

  // How many rows of each rank go in a round. Zero if not even one fits.
  [[nodiscard]] int64_t height_for(int64_t width) const {
    return core::min(core::divide_up(plan_.tile_rows, group_.size()), most_piece_ / width);
  }

  // Those of `rows` that a rank has, numbered from `origin`.
  [[nodiscard]] Range rows_of(int rank, Range rows, int64_t origin) const {
    const int64_t count = length(share_of(rank));
    return {origin + core::min(rows.begin, count), origin + core::min(rows.end, count)};
  }

  void send(const Tile& tile) {
    const Tile own = {rows_of(group_.rank(), tile.rows, 0), tile.columns};
    x_.read(own, {0, own.count()}, group_.gather().open());
    group_.gather().publish_to_all(tile.count() * size_);
  }

  // Calls start(tile) for each tile of `rows`, and a few tiles later finish(tile, pieces).
  template <class Start, class Finish>
  void for_each_round(Range rows, int64_t height, int64_t width, const Start& start,
                      const Finish& finish) {
    const int64_t across = core::divide_up(columns_, width);
    const int64_t tiles = core::divide_up(length(rows), height) * across;
    const auto tile_at = [&](int64_t index) {
      return Tile{core::up_to(rows.begin + index / across * height, height, rows.end),
                  core::up_to(index % across * width, width, columns_)};
    };
    for (int64_t step = 0; step < tiles + plan_.lag; ++step) {
      if (step > 0 && step < tiles) group_.poll();
      if (step < tiles) {
        send(tile_at(step));
        start(tile_at(step));
      }
      if (step < plan_.lag) continue;
      finish(tile_at(step - plan_.lag), group_.gather().receive());
      group_.gather().release();
    }
  }

  // Gathers `rows` of every rank into `to`: where they belong, or if `is_packed`, with no gaps.
  void copy_rows(Range rows, int64_t height, int64_t width, const Matrix& to, bool is_packed) {
    const auto finish = [&](const Tile& tile, std::span<const std::byte*> pieces) {
      int64_t packed = 0;
      for (int rank = 0; rank < group_.size(); ++rank) {
        const int64_t origin = is_packed ? packed - rows.begin : share_of(rank).begin;
        const Tile theirs = {rows_of(rank, tile.rows, origin), tile.columns};
        to.write(theirs, {0, theirs.count()}, pieces[rank]);
        packed += length(rows_of(rank, rows, 0));
      }
    };
    for_each_round(rows, height, width, [](const Tile& /*tile*/) {}, finish);
  }

  void multiply_slice(const core::View& a, const Tile& tile, const Matrix& out) const {
    const core::View b = call_.b.part(tile.columns);
    const core::View bias = call_.bias.part(tile.columns);
    if (const std::optional<core::View> own = out.view_of(tile))
      return cpu::matmul({a, b, bias, *own}, context_);
    core::Workspace workspace;
    std::byte* const copy = workspace.bytes(tile.count() * core::size_of(call_.out.dtype));
    const core::Shape shape = {length(tile.rows), length(tile.columns)};
    cpu::matmul({a, b, bias, core::dense_view(copy, call_.out.dtype, shape)}, context_);
    out.write(tile, {0, tile.count()}, copy);
  }

  // `values` are the gathered rows `rows`.
  void multiply(const std::byte* values, Range rows, const Matrix& out) const {
    const core::View a =
        core::dense_view(const_cast<std::byte*>(values), call_.x.dtype, {length(rows), columns_});
    for_each_slice(group_, length(rows), columns_, {0, call_.b.shape[1]}, context_.executor,
                   [&](Range slice) { multiply_slice(a, {rows, slice}, out); });
    if (!call_.gathered) return;
    const Tile tile = {rows, {0, columns_}};
    Matrix(call_.gathered, columns_, context_.executor).write(tile, {0, tile.count()}, values);
  }

  // Each rank's rows are multiplied where they arrive, and a rank's own while the others' travel.
  void multiply_in_buffers(const Matrix& out, int64_t height) {
    height = core::divide_up(tallest_, core::divide_up(tallest_, height));  // even tiles
    const auto multiply_piece = [&](int rank, const Tile& tile, const std::byte* values) {
      multiply(values, rows_of(rank, tile.rows, share_of(rank).begin), out);
    };
    for_each_round(
        {0, tallest_}, height, columns_,
        [&](const Tile& tile) {
          multiply_piece(group_.rank(), tile, group_.gather().last_published());
        },
        [&](const Tile& tile, std::span<const std::byte*> pieces) {
          for (int rank = 0; rank < group_.size(); ++rank) {
            if (rank != group_.rank()) multiply_piece(rank, tile, pieces[rank]);
          }
        });
  }

  void multiply_copies(const Matrix& out, int64_t height) {
    height = core::min(height, tallest_);
    core::Workspace workspace;
    const core::Shape shape = {height * group_.size(), columns_};
    const core::View copy =
        core::dense_view(workspace.bytes(shape.product() * size_), call_.x.dtype, shape);
    const int64_t width = std::clamp<int64_t>(columns_, 1, most_piece_);
    for (int64_t first = 0; first < tallest_; first += height) {
      const Range rows = core::up_to(first, height, tallest_);
      copy_rows(rows, height, width, Matrix(copy, columns_, context_.executor), true);
      if (height == tallest_) return multiply(copy.data, {0, first_axis_ * unit_}, out);
      const std::byte* values = copy.data;
      for (int rank = 0; rank < group_.size(); ++rank) {
        const Range theirs = rows_of(rank, rows, share_of(rank).begin);
        multiply(values, theirs, out);
        values += length(theirs) * columns_ * size_;
      }
    }
  }

  const Call& call_;
  const core::Plan& plan_;
  Group& group_;
  const core::Context& context_;
  int64_t first_axis_;  // of the result
  int64_t unit_;        // rows for each index of that axis
  int64_t columns_;
  int64_t size_;
  int64_t most_piece_;
  int64_t tallest_;  // share
  Matrix x_;
};

}  // namespace

void gather(const Call& call, Group& group, const core::Context& context) {
  Gathering(call, group, context).run();
}

}  // namespace plait::comm
