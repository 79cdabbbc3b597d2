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
    const int64_t stride = core::round_up(length(columns), core::kRun);
    const int64_t group_floats = cpu::kGroupColumns * stride;
    const int64_t floats = group_floats + cpu::product_workspace_floats(*embedding_, 1);
    pass.for_each(pass.count(), group_floats / 4, floats, [&](int64_t token, float* group) {
      const int64_t row = pass.tokens[token].id - own_.begin, within = row % cpu::kGroupColumns;
      const Row out(to.out, token);
      if (row < 0 || row >= length(own_)) {
        std::memset(out.data, 0, length(columns) * core::size_of(out.dtype));
        return;
      }
      cpu::level_for_products(PLAIT_FP32)
          .products.widen(cpu::columns_of(*embedding_, core::up_to(row - within, cpu::kGroupColumns,
                                                                   length(own_))),
                          0, core::units_touched(columns, core::kRun),
                          {Row(group).data, PLAIT_FP32, stride}, group + group_floats);
      copy_row(group + within * stride, out, length(columns));
    });
  }};
}

}  // namespace plait::runtime
