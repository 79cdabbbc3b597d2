// One step on its way through the layers: its tokens, and all that a layer needs to work on them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/launch.h"
#include "runtime/cache.h"
#include "runtime/ranks.h"
#include "runtime/scratch.h"

namespace plait::runtime {

struct Token {
  int32_t id, position;
  const Chunk* chunk;
};

class Pass {
 public:
  Pass(const Step& batch, plait_dtype type, const Cache& blocks, const Ranks& all_ranks,
       const Plans& tuned, Scratch& for_step, Scratch& for_sublayer);

  [[nodiscard]] int64_t count() const { return std::ssize(tokens); }

  // These last until the sublayer ends. By default there is a row for each token.
  template <class T>
  T* array(int64_t size) {
    return sublayer_scratch.take<T>(size);
  }
  RowList rows(plait_dtype type, int64_t width) { return rows(type, width, count()); }
  RowList rows(plait_dtype type, int64_t width, int64_t height);

  // A table that several layers need. The first to ask for `key` makes it, in the step's scratch.
  const float* shared_table(const void* key, int64_t floats, const auto& fill) {
    for (const auto& [known, table] : tables_) {
      if (known == key) return table;
    }
    float* const table = step_scratch.take<float>(floats);
    fill(table);
    return tables_.emplace_back(key, table).second;
  }

  // All in one fork-join. A rank may have no share of some.
  void multiply(std::vector<cpu::ProductJob> jobs) const;

  // For a sublayer's input, of which each rank has written its own tokens. The next call of
  // `multiply`, which must be the first to read it, gathers the others'.
  void gather_in_next_product(const RowList& input, int64_t width) { ungathered_ = {input, width}; }

  // That product reads no token before this one.
  void gather_only_from(int64_t token) { first_gathered_ = token; }

  // Calls body(index, workspace) for each index, on as many threads as `values` each are worth.
  void for_each(int64_t items, int64_t values, int64_t workspace_floats, const auto& body) const {
    if (items == 0) return;
    cpu::for_each_share(items, 1, items * values * 16, workspace_floats, context,
                        [&](Range share, float* workspace) {
                          for (int64_t index = share.begin; index < share.end; ++index)
                            body(index, workspace);
                        });
  }

  // Calls body(token, some columns, workspace) so as to cover `width` columns of every token. It
  // cuts them at multiples of `piece`, so that a single token is shared among the threads too.
  void for_each_piece(int64_t width, int64_t piece, int64_t values_per_column,
                      int64_t workspace_floats, const auto& body) const {
    cpu::for_each_rectangle(count(), width, piece, count() * width * values_per_column * 16,
                            workspace_floats, context,
                            [&](Range some, Range columns, float* workspace) {
                              for (int64_t token = some.begin; token < some.end; ++token)
                                body(token, columns, workspace);
                            });
  }

  const Step& step;
  std::vector<Token> tokens;
  const plait_dtype dtype;  // of the activations and the cache
  const Cache& cache;
  const Ranks& ranks;
  const Plans& plans;
  const core::Context& context;  // with no plan
  Scratch &step_scratch, &sublayer_scratch;

 private:
  void gather_and_multiply(const RowList& input, int64_t width,
                           const std::vector<cpu::ProductJob>& jobs) const;

  mutable std::optional<std::pair<RowList, int64_t>> ungathered_;
  int64_t first_gathered_ = 0;
  std::vector<std::pair<const void*, const float*>> tables_;
};

// Attention, or a feed-forward network: what stands between two reads of the residual.
class Sublayer {
 public:
  Sublayer() = default;
  Sublayer(const Sublayer&) = delete;
  Sublayer& operator=(const Sublayer&) = delete;
  virtual ~Sublayer() = default;

  // `x` has the normalised input of every token. It must first be read by `Pass::multiply`.
  virtual Output run(Pass& pass, const RowList& x) const = 0;

  // Of its largest array of activations, for one token. It bounds the tokens of a step.
  [[nodiscard]] virtual int64_t widest_row_bytes(plait_dtype dtype) const = 0;
};

}  // namespace plait::runtime
