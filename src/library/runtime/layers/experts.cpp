#include "runtime/layers/experts.h"

#include <cstring>
#include <numeric>

#include "cpu/product.h"

namespace plait::runtime {
namespace {

// One product's results stay in the cache until they are added to the sums.
constexpr int64_t kBandRows = 192;
constexpr int64_t kBandFloats = kBandRows * cpu::kBlockColumns;
// The slices' sums are made for so many columns at a time that they fit in this.
constexpr int64_t kMostSumBytes = 16 << 20;

}  // namespace

Experts::Experts(const Loader& loader, const std::string& name, const ExpertSettings& settings)
    : settings_(settings),
      router_(loader, name + ".gate", settings.router),
      slices_(loader.ranks.slices_of(settings.hidden)) {
  StoredTensors& tensors = loader.tensors;
  const int64_t count = settings.router.experts, hidden = settings.hidden, width = loader.width;
  const auto add_named = [&](const std::string& expert) {
    const StoredMatrix gate = tensors.matrix(expert + ".gate_proj.weight", hidden, width);
    const StoredMatrix up = tensors.matrix(expert + ".up_proj.weight", hidden, width);
    add_expert(loader, gate, up, tensors.matrix(expert + ".down_proj.weight", width, hidden));
  };
  const int64_t bytes_before = loader.weights.bytes();
  for (int64_t index = 0; index < count; ++index) {
    // transformers holds the experts in two stacks, and sometimes saves them so.
    if (const std::string stack = name + ".experts.gate_up_proj"; tensors.has(stack)) {
      const StoredMatrix both = tensors.matrix_of_stack(stack, index, {count, 2 * hidden, width});
      add_expert(
          loader, both.some_rows({0, hidden}), both.some_rows({hidden, 2 * hidden}),
          tensors.matrix_of_stack(name + ".experts.down_proj", index, {count, width, hidden}));
    } else {
      add_named(name + ".experts." + std::to_string(index));
    }
  }
  loader.weights.note_unread((loader.weights.bytes() - bytes_before) / count *
                             (count - settings.router.chosen));
  if (settings.has_shared_expert) add_named(name + ".shared_experts");
}

void Experts::add_expert(const Loader& loader, const StoredMatrix& gate, const StoredMatrix& up,
                         const StoredMatrix& down) {
  const Range own = loader.ranks.part_of(settings_.hidden);
  experts_.push_back({{{loader, gate, own}, {loader, up, own}, settings_.limit},
                      loader.weights.matrices(down, slices_, Precision::kAsAsked)});
  for (const Matrix* const weight : experts_.back().down)
    product_floats_ = std::max(product_floats_, cpu::product_workspace_floats(*weight, kBandRows));
}

Output Experts::run(Pass& pass, const RowList& x) const {
  Dealt dealt = deal(pass, router_.run(pass, x));
  const int64_t rows = dealt.rows_of_experts.back().second.end;
  const int64_t columns = experts_[0].input.up.columns();
  const RowList gates = pass.rows(PLAIT_FP32, columns, rows);
  dealt.hidden = pass.rows(pass.dtype, columns, rows);
  auto* const sources = pass.array<int64_t>(rows);
  for (int64_t row = 0; row < rows; ++row) sources[row] = x.offset_of(dealt.tokens[row]);
  std::vector<cpu::ProductJob> jobs;
  jobs.reserve(2 * dealt.rows_of_experts.size());
  for (const auto& [expert, own] : dealt.rows_of_experts) {
    expert->input.add_jobs({x.data, x.dtype, 0, sources + own.begin}, length(own),
                           from_row(gates, own.begin), from_row(dealt.hidden, own.begin), jobs);
  }
  pass.multiply(std::move(jobs));
  return {[this, &pass, dealt = std::move(dealt)](Range some, const cpu::Epilogue& to) {
            add_up(pass, dealt, some, to);
          },
          nullptr, pass.dtype, columns * rows / pass.count()};
}

Experts::Dealt Experts::deal(Pass& pass, const Route* routes) const {
  const int64_t chosen = settings_.router.chosen;
  const auto for_each_use = [&](const auto& visit) {
    for (int64_t token = 0; token < pass.count(); ++token) {
      for (const Route& route : std::span(routes + token * chosen, chosen)) visit(token, route);
      if (settings_.has_shared_expert)
        visit(token, Route{static_cast<int32_t>(experts_.size() - 1), 1});
    }
  };
  std::vector<int64_t> next_rows(experts_.size());
  for_each_use([&](int64_t /*token*/, Route route) { ++next_rows[route.expert]; });
  Dealt dealt = {};
  int64_t rows = 0;
  for (size_t expert = 0; expert < experts_.size(); ++expert) {
    const int64_t count = std::exchange(next_rows[expert], rows);
    if (count > 0) dealt.rows_of_experts.emplace_back(&experts_[expert], Range{rows, rows + count});
    rows += count;
  }
  auto* const tokens = pass.array<int64_t>(rows);
  auto* const weights = pass.array<float>(rows);
  for_each_use([&](int64_t token, Route route) {
    const int64_t row = next_rows[route.expert]++;
    tokens[row] = token;
    weights[row] = route.weight;
  });
  dealt.tokens = tokens;
  dealt.weights = weights;
  return dealt;
}

// A task is one slice of a block of columns, for all the experts.
void Experts::add_up(Pass& pass, const Dealt& dealt, Range columns, const cpu::Epilogue& to) const {
  using cpu::kBlockColumns;
  const core::Executor& executor = pass.context.executor;
  const int64_t tokens = pass.count(), slices = std::ssize(slices_);
  int64_t tallest = 0;
  for (const auto& [expert, rows] : dealt.rows_of_experts)
    tallest = std::max(tallest, core::min(length(rows), kBandRows));
  const int64_t weights =
      std::ssize(dealt.rows_of_experts) * length(columns) * experts_[0].input.up.columns();
  const int64_t workers = cpu::workers_for(weights * tallest, executor);
  const int64_t wave =
      core::min(length(columns), std::max(kMostSumBytes / (4 * slices * tokens) / kBlockColumns,
                                          core::divide_up(workers, slices)) *
                                     kBlockColumns);
  const RowList sums = pass.rows(PLAIT_FP32, wave, slices * tokens);
  const core::WorkerWorkspace workspace(workers, kBandFloats + product_floats_);
  cpu::level_for_products(pass.dtype);  // asks for AMX here, where a failure can be thrown
  for (int64_t done = 0; done < length(columns); done += wave) {
    const int64_t width = core::min(wave, length(columns) - done);
    const int64_t widest = kBandFloats / tallest / kBlockColumns * kBlockColumns;
    const int64_t blocks = core::min(
        core::round_up(core::divide_up(width, widest), workers / std::gcd(workers, slices)),
        core::divide_up(width, cpu::kGroupColumns));
    const int64_t unit = width >= blocks * kBlockColumns ? kBlockColumns : cpu::kGroupColumns;
    executor.for_each(blocks * slices, workers, [&](int64_t task, int64_t worker) {
      const Range block = core::share_of(width, blocks, task / slices, unit);
      const RowList own = from_column(from_row(sums, task % slices * tokens), block.begin);
      for (int64_t token = 0; token < tokens; ++token)
        std::memset(own.at<float>(token), 0, 4 * length(block));
      const int64_t first = columns.begin + done + block.begin;
      add_up_slice(dealt, task % slices, {first, first + length(block)}, own, workspace[worker]);
    });
    pass.for_each_piece(width, kBlockColumns, slices, 0,
                        [&](int64_t token, Range some, float* /*workspace*/) {
                          std::array<const std::byte*, cpu::kSlices> terms{};
                          for (int64_t slice = 0; slice < slices; ++slice)
                            terms[slice] = Row(sums, slice * tokens + token, some.begin).data;
                          add_partial_sums(std::span(terms).first(slices), length(some),
                                           from_column(to, done + some.begin), token);
                        });
  }
}

void Experts::add_up_slice(const Dealt& dealt, size_t slice, Range columns, const RowList& sums,
                           float* workspace) const {
  if (length(slices_[slice]) == 0) return;
  const auto add_scaled = cpu::kernels().add_scaled;
  const RowList hidden = from_column(dealt.hidden, slices_[slice].begin - slices_[0].begin);
  const RowList results = {Row(workspace).data, PLAIT_FP32, length(columns)};
  for (const auto& [expert, rows] : dealt.rows_of_experts) {
    const Matrix weight = cpu::columns_of(*expert->down[slice], columns);
    for (int64_t first = rows.begin; first < rows.end; first += kBandRows) {
      const int64_t count = core::min(kBandRows, rows.end - first);
      cpu::multiply_task({from_row(hidden, first), count, weight, {results}},
                         {{0, count}, {0, weight.columns}, {0, cpu::runs_of(weight.depth)}},
                         workspace + kBandFloats);
      for (int64_t row = 0; row < count; ++row) {
        add_scaled(results.at<float>(row), dealt.weights[first + row],
                   sums.at<float>(dealt.tokens[first + row]), weight.columns);
      }
    }
  }
}

}  // namespace plait::runtime
