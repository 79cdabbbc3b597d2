#include "runtime/ranks.h"

#include <cmath>
#include <cstring>

#include "comm/collectives.h"
#include "comm/plan.h"
#include "cpu/launch.h"

namespace plait::runtime {
namespace {

constexpr int64_t kMostUnscatteredTokens = 8;
// Much longer messages fill the queues of a slow link, where they hold up its acknowledgements.
constexpr int64_t kCopiedPieceBytes = 320 << 10;

int64_t values_in_row(const Share& share) {
  int64_t count = 0;
  for (const Range columns : share.columns) count += length(columns);
  return count;
}

// Calls copy(run, its bytes, the bytes before it) for each run of a share that lies in the `bytes`
// of its message.
void for_each_run(const RowList& array, const Share& share, Range bytes, const auto& copy) {
  const int64_t size = core::size_of(array.dtype);
  const int64_t row_bytes = values_in_row(share) * size;
  if (row_bytes == 0) return;
  const int64_t rows = core::min(core::divide_up(bytes.end, row_bytes), length(share.rows));
  for (int64_t row = bytes.begin / row_bytes; row < rows; ++row) {
    for (int64_t start = row * row_bytes; const Range columns : share.columns) {
      const Range run = {std::max(start, bytes.begin),
                         core::min(start + length(columns) * size, bytes.end)};
      if (length(run) > 0) {
        copy(Row(array, share.rows.begin + row, columns.begin).data + (run.begin - start),
             length(run), run.begin - bytes.begin);
      }
      start += length(columns) * size;
    }
  }
}

}  // namespace

Range Ranks::cut(int64_t size, int64_t index, int64_t parts) {
  const int64_t runs = core::divide_up(size, core::kRun);
  return {index * runs / parts * core::kRun,
          core::min((index + 1) * runs / parts * core::kRun, size)};
}

std::vector<Range> Ranks::slices_of(int64_t depth) const {
  if (!keeps_the_bits()) return {part_of(depth)};
  std::vector<Range> slices(cpu::kSlices / size_);
  for (int64_t index = rank_ * std::ssize(slices); Range& slice : slices)
    slice = cut(depth, index++, cpu::kSlices);
  return slices;
}

Range Ranks::tokens_of(int64_t tokens, int rank) const {
  return tokens <= kMostUnscatteredTokens ? Range{0, tokens} : core::share_of(tokens, size_, rank);
}

void Ranks::sum(const Output& output, int64_t tokens, int64_t width, cpu::Epilogue to,
                const Plans& plans) const {
  to.bias = output.bias;
  if (size_ == 1) return output.multiply({0, width}, to);
  if (tokens <= kMostUnscatteredTokens) return sum_everywhere(output, tokens, width, to);
  sum_and_scatter(output, tokens, width, to, plans);
}

// One round: each rank multiplies into its slot, and then adds up all the slots itself.
void Ranks::sum_everywhere(const Output& output, int64_t tokens, int64_t width,
                           const cpu::Epilogue& to) const {
  comm::Channel& channel = group_->gather();
  const int64_t most =
      channel.most_piece_bytes() / 4 / tokens / cpu::kGroupColumns * cpu::kGroupColumns;
  for (int64_t first = 0; first < width; first += most) {
    const Range columns = core::up_to(first, most, width);
    output.multiply(columns, {{channel.open(), PLAIT_FP32, length(columns)}});
    channel.publish_to_all(tokens * length(columns) * 4);
    const std::span<const std::byte*> sums = channel.receive();
    for (int64_t token = 0; token < tokens; ++token) {
      add_partial_sums(sums, length(columns), from_column(to, first), token);
      for (const std::byte*& row : sums) row += length(columns) * 4;
    }
    channel.release();
  }
}

// The fused product and reduce-scatter: one tile of columns travels while the next is multiplied.
void Ranks::sum_and_scatter(const Output& output, int64_t tokens, int64_t width,
                            const cpu::Epilogue& to, const Plans& plans) const {
  const int64_t own = length(tokens_of(tokens, rank_));
  comm::Call call = {
      .name = "model",
      .pattern = comm::Pattern::kReduceScatter,
      .x = core::dense_view(nullptr, PLAIT_FP32, {tokens, 0}),
      .b = core::dense_view(nullptr, PLAIT_FP32, {0, width}),
      .bias = {},
      .out = core::dense_view(to.out.data, to.out.dtype, {own, width}, to.out.stride),
      .gathered = {}};
  if (to.bias != nullptr) call.bias = core::dense_view(Row(to.bias).data, PLAIT_FP32, {width});
  call.state = &output;
  call.multiply = [](const void* state, Range columns, float* sums) {
    static_cast<const Output*>(state)->multiply(columns,
                                                {{Row(sums).data, PLAIT_FP32, length(columns)}});
  };
  const auto key = [&] {
    return tuning::Key{{tuning::Op::kMatmulReduceScatter, output.dtype, tuning::Layout::kNT, true,
                        0, size_, group_->hosts()},
                       {tokens, output.depth, width}};
  };
  core::Context context = output.depth > 0 ? plans.for_key(key) : plans.untuned();
  // Rank 0's plan counts, and its tiles have all the rows.
  core::Plan& plan = context.plan =
      output.is_only_copied
          ? core::Plan{.tile_columns = kCopiedPieceBytes / 4 * size_ / tokens, .lag = 2}
          : group_->exchange(comm::plan_for(call, *group_, context))[0];
  const int64_t widest = group_->scatter().most_piece_bytes() / 4 / core::divide_up(tokens, size_);
  plan.tile_rows = tokens;
  plan.tile_columns =
      std::max<int64_t>(core::min(plan.tile_columns, widest) / cpu::kGroupColumns, 1) *
      cpu::kGroupColumns;
  plan.lag = core::min(plan.lag, comm::kSlots - 1);
  comm::reduce(call, *group_, context);
  if (to.residual.data == nullptr || own == 0) return;
  context.plan = {};
  cpu::for_each_share(own, 1, own * width * 12, 0, context, [&](Range rows, float* /*workspace*/) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      cpu::kernels().add_scaled(to.residual.at<float>(row), 1, to.out.at<float>(row), width);
  });
}

void Ranks::gather(const RowList& array, const std::function<Share(int rank)>& share_of,
                   const std::function<void()>& meanwhile) const {
  if (size_ == 1) return;
  if (runner_) return runner_([&] { Ranks(group_).gather(array, share_of, meanwhile); });
  std::vector<Share> shares;
  int64_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Share& share = shares.emplace_back(share_of(rank));
    longest = std::max(longest, length(share.rows) * values_in_row(share));
  }
  longest *= core::size_of(array.dtype);
  comm::Channel& channel = group_->gather();
  const auto copy = cpu::kernels().copy_bytes;
  const int64_t piece = channel.most_piece_bytes();
  const int64_t rounds = core::divide_up(longest, piece);
  // A round is sent before the last is read, so that the link does not wait for the copying.
  for (int64_t round = 0; round <= rounds; ++round) {
    if (round < rounds) {
      const Range bytes = core::up_to(round * piece, piece, longest);
      std::byte* const slot = channel.open();
      for_each_run(array, shares[rank_], bytes,
                   [&](std::byte* run, int64_t count, int64_t at) { copy(run, slot + at, count); });
      channel.publish_to_all(length(bytes));
    }
    if (round == 0) continue;
    if (round == 1 && meanwhile) meanwhile();
    const std::span<const std::byte*> slots = channel.receive();
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == rank_) continue;
      for_each_run(
          array, shares[rank], core::up_to((round - 1) * piece, piece, longest),
          [&](std::byte* run, int64_t count, int64_t at) { copy(slots[rank] + at, run, count); });
    }
    channel.release();
  }
}

void Ranks::broadcast(std::vector<std::byte>& message) const {
  if (size_ == 1) return;
  const int64_t bytes = group_->exchange(std::ssize(message))[0];
  message.resize(bytes);
  gather({message.data(), PLAIT_UINT8, bytes},
         [&](int rank) { return Share{{0, rank == 0 ? 1 : 0}, {{0, bytes}}}; });
}

void Ranks::together(int64_t identity, bool is_patient, const std::function<void()>& body) const {
  if (size_ == 1) return body();
  const double limit = group_->links().timeout.limit();
  if (is_patient) group_->set_timeout(INFINITY);
  try {
    comm::agree(*group_, "a step of the model", {identity});
  } catch (const std::exception&) {
    group_->set_timeout(limit);
    throw;
  }
  group_->set_timeout(limit);
  group_->run(body);
}

}  // namespace plait::runtime
