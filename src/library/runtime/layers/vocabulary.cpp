#include "runtime/layers/vocabulary.h"

#include <cstring>

#include "cpu/product.h"

namespace plait::runtime {

Vocabulary::Vocabulary(const Loader& loader, const std::string& embedding, const std::string& head)
    : head_(loader.ranks), own_(loader.ranks.part_of(loader.vocabulary)) {
  StoredTensors& tensors = loader.tensors;
  const auto stored = [&](const std::string& name) {
    return tensors.matrix(name, loader.vocabulary, loader.width);
  };
  const bool is_shared =
      loader.settings.flag("tie_word_embeddings") && !(tensors.has(embedding) && tensors.has(head));
  head_.add(loader, stored(is_shared && !tensors.has(head) ? embedding : head),
            Precision::kAsStored);
  const int64_t bytes_before = loader.weights.bytes();
  embedding_ = is_shared ? head_.first_part().weight
                         : Linear(loader, stored(embedding), own_, Precision::kAsStored).weight;
  loader.weights.note_unread(loader.weights.bytes() - bytes_before);
}

// A rank that lacks a token's row adds zeros. A packed matrix gives up its rows a group at a time.
Output Vocabulary::embed(const Pass& pass) const {
  return {[this, &pass](Range columns, const cpu::Epilogue& to) {
    using cpu::kGroupColumns;
    const int64_t stride = core::round_up(length(columns), core::kRun);
    const int64_t group_floats = kGroupColumns * stride;
    const auto look_up = [&](int64_t token, Range some, float* group) {
      const int64_t row = pass.tokens[token].id - own_.begin, within = row % kGroupColumns;
      const Row out(to.out, token, some.begin);
      if (row < 0 || row >= length(own_)) {
        std::memset(out.data, 0, length(some) * core::size_of(out.dtype));
        return;
      }
      const Range rows = core::up_to(row - within, kGroupColumns, length(own_));
      const Range runs =
          core::units_touched({columns.begin + some.begin, columns.begin + some.end}, core::kRun);
      cpu::level_for_products(PLAIT_FP32)
          .products.widen(cpu::columns_of(*embedding_, rows), 0, runs,
                          {Row(group).data, PLAIT_FP32, stride}, group + group_floats);
      copy_row(group + within * stride, out, length(some));
    };
    pass.for_each_piece(length(columns), 4 * core::kRun, kGroupColumns,
                        group_floats + cpu::product_workspace_floats(*embedding_, 1), look_up);
  }};
}

}  // namespace plait::runtime
