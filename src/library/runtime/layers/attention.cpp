#include "runtime/layers/attention.h"

#include "cpu/attention.h"

namespace plait::runtime {

Attention::Attention(const Loader& loader, const std::string& name,
                     const AttentionSettings& settings)
    : settings_(settings),
      columns_(loader.ranks.part_of(settings.heads * settings.head_width)),
      heads_(core::units_touched(columns_, settings.head_width)),
      kv_heads_(core::units_touched(heads_, settings.heads / settings.kv_heads)),
      output_(loader, name + ".o_proj", settings.heads * settings.head_width,
              settings.has_output_bias) {
  const int64_t width = settings.head_width;
  const auto projection = [&](const char* part, int64_t heads, Range own) {
    return Linear(loader, name + part, heads * width, loader.width,
                  {own.begin * width, own.end * width}, settings.has_input_biases);
  };
  query_ = projection(".q_proj", settings.heads, heads_);
  key_ = projection(".k_proj", settings.kv_heads, kv_heads_);
  value_ = projection(".v_proj", settings.kv_heads, kv_heads_);
  if (settings.normalises_heads) {
    query_norm_ = loader.norm(name + ".q_norm", width);
    key_norm_ = loader.norm(name + ".k_norm", width);
  }
  const Reach reach = settings.window < PLAIT_MAX_POSITIONS ? Reach{settings.window - 1} : kForever;
  // A rank with no heads still has a line, so that it can count the cache's room.
  cached_ = loader.cache.add_table(reach, width * core::size_of(loader.dtype),
                                   std::max<int64_t>(2 * length(kv_heads_), 1));
}

Output Attention::run(Pass& pass, const RowList& x) const {
  const RowList results = attend(pass, project(pass, x));
  return output_.of(pass, from_column(results, columns_.begin % settings_.head_width));
}

// Returns the queries, and puts the keys and values in the cache.
RowList Attention::project(Pass& pass, const RowList& x) const {
  const int64_t tokens = pass.count(), width = settings_.head_width;
  const int64_t heads = length(heads_), kv_heads = length(kv_heads_);
  const int64_t all_heads = heads + 2 * kv_heads;
  const RowList projected = pass.rows(PLAIT_FP32, all_heads * width);
  pass.multiply({query_.job(x, tokens, projected),
                 key_.job(x, tokens, from_column(projected, heads * width)),
                 value_.job(x, tokens, from_column(projected, (heads + kv_heads) * width))});

  const RowList queries = pass.rows(pass.dtype, heads * width);
  const Rotary& rotary = *settings_.rotary;
  const float* const angles = rotary.angles_of(pass);
  pass.for_each(tokens, all_heads * width, 0, [&](int64_t index, float* /*workspace*/) {
    const Token& token = pass.tokens[index];
    std::byte* const cached = pass.cache.row(cached_, *token.chunk, token.position);
    for (int64_t head = 0; head < all_heads; ++head) {
      float* const row = projected.at<float>(index) + head * width;
      const bool is_query = head < heads;
      if (head < heads + kv_heads) {
        if (settings_.normalises_heads) (is_query ? query_norm_ : key_norm_).apply(row, row);
        rotary.turn_halves(angles + index * width, row);
      }
      copy_row(row,
               is_query ? Row(queries, index, head * width)
                        : Row(cached + (head - heads) * cached_.line_bytes, pass.dtype),
               width);
    }
  });
  return queries;
}

// A job for each chunk and each head of keys.
RowList Attention::attend(Pass& pass, const RowList& queries) const {
  const int64_t width = settings_.head_width, window = settings_.window;
  const int64_t group = settings_.heads / settings_.kv_heads;
  const RowList results = pass.rows(pass.dtype, length(heads_) * width);
  std::vector<cpu::AttentionJob> jobs;
  for (int64_t first = 0; const Chunk& chunk : pass.step.chunks) {
    const Range keys = {std::max<int64_t>(chunk.position - window + 1, 0),
                        chunk.position + chunk.count};
    const auto** const rows = pass.array<const std::byte*>(length(keys));
    pass.cache.list_rows(cached_, chunk, keys, rows);
    for (int64_t line = 0; line < length(kv_heads_); ++line) {
      const int64_t start = (kv_heads_.begin + line) * group;
      const Range own = {std::max(start, heads_.begin), core::min(start + group, heads_.end)};
      const auto heads_in = [&](const RowList& array) {
        return cpu::Heads{Row(array, first, (own.begin - heads_.begin) * width).data, array.dtype,
                          array.stride, width};
      };
      const int64_t own_key = chunk.position - keys.begin;
      jobs.push_back({.q = heads_in(queries),
                      .k = {},
                      .v = {},
                      .mask = {},
                      .out = heads_in(results),
                      .queries = chunk.count,
                      .keys = length(keys),
                      .key_width = width,
                      .value_width = width,
                      .group = length(own),
                      .sinks = nullptr,
                      .scale = inverse_root(width),
                      .first_offset = own_key + 1 - core::min(window, length(keys)),
                      .end_offset = own_key + 1,
                      .paged = {rows, line * cached_.line_bytes,
                                (length(kv_heads_) + line) * cached_.line_bytes}});
    }
    first += chunk.count;
  }
  cpu::attend(jobs, 1, pass.context.executor);
  return results;
}

}  // namespace plait::runtime
