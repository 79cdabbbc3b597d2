#include "runtime/layers/compressed_attention.h"

#include "cpu/attention.h"

namespace plait::runtime {

CompressedAttention::CompressedAttention(const Loader& loader, const std::string& name,
                                         const CompressedAttentionSettings& settings)
    : settings_(settings),
      group_columns_(settings.heads * settings.head_width / settings.groups),
      columns_(loader.ranks.part_of(settings.groups * settings.group_width)),
      groups_(core::units_touched(columns_, settings.group_width)),
      heads_(core::units_touched({groups_.begin * group_columns_, groups_.end * group_columns_},
                                 settings.head_width)),
      inputs_(loader.ranks),
      latent_norm_(loader.norm(name + ".q_norm", settings.latent_width)),
      key_norm_(loader.norm(name + ".kv_norm", settings.head_width)),
      query_norm_{nullptr, settings.head_width, loader.norm_eps},
      query_(loader, name + ".wq_b", settings.heads * settings.head_width, settings.latent_width,
             {heads_.begin * settings.head_width, heads_.end * settings.head_width}),
      sinks_(loader.floats(name + ".attn_sink", {settings.heads}) + heads_.begin),
      output_(loader, name + ".wo_b", settings.groups * settings.group_width),
      recent_(loader.cache.add_table({settings.window - 1},
                                     settings.head_width * core::size_of(loader.dtype))) {
  StoredTensors& tensors = loader.tensors;
  inputs_.add(loader, tensors.matrix(name + ".wq_a.weight", settings.latent_width, loader.width));
  inputs_.add(loader, tensors.matrix(name + ".wkv.weight", settings.head_width, loader.width));
  if (settings.compressor)
    compressor_.emplace(loader, name + ".compressor", *settings.compressor, inputs_);
  if (settings.indexer) indexer_.emplace(loader, name + ".indexer", *settings.indexer, inputs_);
  const int64_t width = settings.group_width;
  const StoredMatrix all =
      tensors.matrix(name + ".wo_a.weight", settings.groups * width, group_columns_);
  for (int64_t group = groups_.begin; group < groups_.end; ++group) {
    narrowers_.emplace_back(loader, all,
                            Range{std::max(group * width, columns_.begin),
                                  core::min((group + 1) * width, columns_.end)});
  }
}

Output CompressedAttention::run(Pass& pass, const RowList& x) const {
  const RowList inputs = pass.rows(PLAIT_FP32, inputs_.columns());
  inputs_.run(pass, x, pass.count(), inputs);
  const RowList latents = split_inputs(pass, inputs);
  if (compressor_) compressor_->run(pass, inputs);
  const std::vector<const int32_t*> picked =
      indexer_ ? indexer_->run(pass, inputs, latents) : std::vector<const int32_t*>(pass.count());
  const RowList results = attend(pass, find_queries(pass, latents), picked);
  return output_.of(pass, narrow_groups(pass, results));
}

// Returns the normalised latents, and puts the keys in the cache.
RowList CompressedAttention::split_inputs(Pass& pass, const RowList& inputs) const {
  const int64_t latent_width = settings_.latent_width, width = settings_.head_width;
  const Rotary& rotary = *settings_.rotary;
  const float* const angles = rotary.angles_of(pass);
  const RowList latents = pass.rows(pass.dtype, latent_width);
  pass.for_each(pass.count(), latent_width + width, 0, [&](int64_t index, float* /*workspace*/) {
    const Token& token = pass.tokens[index];
    float *const latent = inputs.at<float>(index), *const key = latent + latent_width;
    latent_norm_.apply(latent, latent);
    copy_row(latent, {latents, index}, latent_width);
    key_norm_.apply(key, key);
    rotary.turn_neighbours(angles + index * rotary.width(), key + width - rotary.width());
    copy_row(key, {pass.cache.row(recent_, *token.chunk, token.position), pass.dtype}, width);
  });
  return latents;
}

RowList CompressedAttention::find_queries(Pass& pass, const RowList& latents) const {
  const int64_t heads = length(heads_), width = settings_.head_width;
  const Rotary& rotary = *settings_.rotary;
  const float* const angles = rotary.angles_of(pass);
  const RowList queries = pass.rows(pass.dtype, heads * width);
  pass.multiply({query_.job(latents, pass.count(), queries)});
  pass.for_each(pass.count() * heads, 2 * width, width, [&](int64_t index, float* query) {
    const Row stored(queries, index / heads, index % heads * width);
    copy_row(stored, query, width);
    query_norm_.apply(query, query);
    rotary.turn_neighbours(angles + index / heads * rotary.width(), query + width - rotary.width());
    copy_row(query, stored, width);
  });
  return queries;
}

// Each token has keys of its own, and so is a job of its own, whose rows are its heads.
RowList CompressedAttention::attend(Pass& pass, const RowList& queries,
                                    std::span<const int32_t* const> picked) const {
  const int64_t width = settings_.head_width;
  const RowList results = pass.rows(pass.dtype, length(heads_) * width);
  if (length(heads_) == 0) return results;
  const auto entries =
      compressor_ ? compressor_->list_entries(pass) : std::vector<const std::byte* const*>();
  const auto window_of = [&](const Token& token) {
    return Range{std::max<int64_t>(token.position + 1 - settings_.window, 0), token.position + 1};
  };
  std::vector<cpu::AttentionJob> jobs;
  jobs.reserve(pass.count());
  for (const Token& token : pass.tokens) {
    const int64_t index = std::ssize(jobs);
    int64_t keys = compressor_ ? compressor_->entries_seen_by(token) : 0;
    if (indexer_) keys = core::min(keys, indexer_->picks());
    keys += length(window_of(token));
    jobs.push_back({.q = {Row(queries, index).data, pass.dtype, 0, width},
                    .k = {},
                    .v = {},
                    .mask = {},
                    .out = {Row(results, index).data, pass.dtype, 0, width},
                    .queries = 1,
                    .keys = keys,
                    .key_width = width,
                    .value_width = width,
                    .group = length(heads_),
                    .sinks = sinks_,
                    .scale = inverse_root(width),
                    .first_offset = 0,
                    .end_offset = keys,
                    .paged = {pass.array<const std::byte*>(keys)}});
  }
  pass.for_each(pass.count(), jobs.back().keys, 0, [&](int64_t index, float* /*workspace*/) {
    const Token& token = pass.tokens[index];
    const auto** const rows = const_cast<const std::byte**>(jobs[index].paged.rows);
    const std::byte** const rest =
        pass.cache.list_rows(recent_, *token.chunk, window_of(token), rows);
    for (int64_t k = 0; k < jobs[index].keys - (rest - rows); ++k)
      rest[k] = entries[index][picked[index] == nullptr ? k : picked[index][k]];
  });
  cpu::attend(jobs, 1, pass.context.executor);
  return results;
}

// The values were turned along with the keys, so the results are first turned back.
RowList CompressedAttention::narrow_groups(Pass& pass, const RowList& results) const {
  const int64_t heads = length(heads_), width = settings_.head_width;
  const Rotary& rotary = *settings_.rotary;
  const int64_t turned = rotary.width();
  const float* const angles = rotary.angles_of(pass);
  pass.for_each(pass.count() * heads, 8 * turned, turned, [&](int64_t index, float* end) {
    const Row stored(results, index / heads, (index % heads + 1) * width - turned);
    copy_row(stored, end, turned);
    rotary.turn_neighbours(angles + index / heads * turned, end, -1);
    copy_row(end, stored, turned);
  });
  const RowList narrowed = pass.rows(pass.dtype, length(columns_));
  std::vector<cpu::ProductJob> jobs;
  for (int64_t column = 0; const Linear& narrower : narrowers_) {
    const int64_t first =
        (groups_.begin + std::ssize(jobs)) * group_columns_ - heads_.begin * width;
    jobs.push_back(
        narrower.job(from_column(results, first), pass.count(), from_column(narrowed, column)));
    column += narrower.columns();
  }
  pass.multiply(std::move(jobs));
  return narrowed;
}

}  // namespace plait::runtime
