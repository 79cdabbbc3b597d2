#include "runtime/layers/compressor.h"

#include <cmath>

namespace plait::runtime {

Compressor::Compressor(const Loader& loader, const std::string& name,
                       const CompressorSettings& settings, GatheredLinear& inputs)
    : settings_(settings),
      columns_(settings.width * (settings.overlaps ? 2 : 1)),
      first_column_(inputs.columns()),
      gate_biases_(loader.floats(name + ".ape", {settings.rate, columns_})),
      norm_(loader.norm(name + ".kv_norm", settings.width)),
      waiting_(loader.cache.add_table({settings.overlaps ? settings.rate : 0, settings.rate},
                                      2 * columns_ * int64_t{sizeof(float)})),
      entries_(loader.cache.add_table(kForever, settings.width * core::size_of(loader.dtype), 1,
                                      settings.rate)) {
  for (const char* const part : {".wkv.weight", ".wgate.weight"})
    inputs.add(loader, loader.tensors.matrix(name + part, columns_, loader.width),
               Precision::kAsStored);
}

void Compressor::run(Pass& pass, const RowList& inputs) const {
  const int64_t rate = settings_.rate;
  pass.for_each(pass.count(), columns_, 0, [&](int64_t index, float* /*workspace*/) {
    const Token& token = pass.tokens[index];
    auto* const row =
        reinterpret_cast<float*>(pass.cache.row(waiting_, *token.chunk, token.position));
    copy_row({inputs, index, first_column_}, row, 2 * columns_);
    cpu::kernels().add_scaled(gate_biases_ + token.position % rate * columns_, 1, row + columns_,
                              columns_);
  });
  std::vector<const Token*> lasts;
  for (const Token& token : pass.tokens) {
    if ((token.position + 1) % rate == 0) lasts.push_back(&token);
  }
  pass.for_each(std::ssize(lasts), 4 * rate * columns_, 4 * settings_.width,
                [&](int64_t index, float* workspace) { pool(pass, *lasts[index], workspace); });
}

void Compressor::pool(const Pass& pass, const Token& last, float* workspace) const {
  const int64_t rate = settings_.rate, width = settings_.width;
  const int64_t start = last.position + 1 - rate;
  const auto for_each_member = [&](const auto& visit) {
    for (int64_t position = settings_.overlaps && start > 0 ? start - rate : start;
         position <= last.position; ++position) {
      const auto* const row =
          reinterpret_cast<const float*>(pass.cache.row(waiting_, *last.chunk, position));
      const float* const values = row + (position < start ? 0 : columns_ - width);
      visit(values, values + columns_);
    }
  };
  float *const largest = workspace, *const terms = largest + width;
  float *const totals = terms + width, *const entry = totals + width;
  std::fill_n(largest, width, -INFINITY);
  std::fill_n(totals, 2 * width, 0.0F);
  for_each_member([&](const float* /*values*/, const float* gates) {
    for (int64_t k = 0; k < width; ++k) largest[k] = std::max(largest[k], gates[k]);
  });
  for_each_member([&](const float* values, const float* gates) {
    for (int64_t k = 0; k < width; ++k) terms[k] = gates[k] - largest[k];
    activate(terms, width, PLAIT_EXP);
    for (int64_t k = 0; k < width; ++k) totals[k] += terms[k];
    for (int64_t k = 0; k < width; ++k) entry[k] += terms[k] * values[k];
  });
  for (int64_t k = 0; k < width; ++k) entry[k] /= totals[k];
  norm_.apply(entry, entry);
  // An entry stands at its group's first position.
  const Rotary& rotary = *settings_.rotary;
  rotary.find_angles(start, terms);
  rotary.turn_neighbours(terms, entry + width - rotary.width());
  copy_row(entry, {pass.cache.row(entries_, *last.chunk, start / rate), pass.dtype}, width);
}

std::vector<const std::byte* const*> Compressor::list_entries(Pass& pass) const {
  std::vector<const std::byte* const*> lists;
  for (const Chunk& chunk : pass.step.chunks) {
    const int64_t count = (chunk.position + chunk.count) / settings_.rate;
    const auto** const rows = pass.array<const std::byte*>(count);
    pass.cache.list_rows(entries_, chunk, {0, count}, rows);
    lists.insert(lists.end(), chunk.count, rows);
  }
  return lists;
}

}  // namespace plait::runtime
