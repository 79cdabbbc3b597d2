// One step on its way through the layers: its tokens, and all that a layer needs to work on them.
#pragma once

#include <initializer_list>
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
       const core::Context& threads, Scratch& for_step, Scratch& for_sublayer);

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

  // Calls body(index, workspace) for each index, on as many threads as `values` each are worth.
  void for_each(int64_t items, int64_t values, int64_t workspace_floats, const auto& body) const {
    if (items == 0) return;
    cpu::for_each_share(items, 1, items * values * 16, workspace_floats, context,
                        [&](Range share, float* workspace) {
                          for (int64_t index = share.begin; index < share.end; ++index)
                            body(index, workspace);
                        });
  }

  const Step& step;
  std::vector<Token> tokens;
  const plait_dtype dtype;  // of the activations and the cache
  const Cache& cache;
  const Ranks& ranks;
  const core::Context& context;
  Scratch &step_scratch, &sublayer_scratch;

 private:
  std::vector<std::pair<const void*, const float*>> tables_;
};

// Attention, or a feed-forward network: what stands between two reads of the residual.
class Sublayer {
 public:
  Sublayer() = default;
  Sublayer(const Sublayer&) = delete;
  Sublayer& operator=(const Sublayer&) = delete;
  virtual ~Sublayer() = default;

  // `x` has the normalised input of every token.
  virtual Output run(Pass& pass, const RowList& x) const = 0;

  // Of its largest array of activations, for one token. It bounds the tokens of a step.
  [[nodiscard]] virtual int64_t widest_row_bytes(plait_dtype dtype) const = 0;
};

}  // namespace plait::runtime
