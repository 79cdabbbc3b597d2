#include "runtime/layers/linear.h"

#include "cpu/product.h"

namespace plait::runtime {

Linear::Linear(const Loader& loader, const StoredMatrix& stored, Range rows, Precision precision)
    : weight(loader.matrix(stored.some_rows(rows), {0, stored.depth}, precision)) {}

Linear::Linear(const Loader& loader, const std::string& name, int64_t outputs, int64_t inputs,
               Range rows, bool has_bias)
    : Linear(loader, loader.tensors.matrix(name + ".weight", outputs, inputs), rows) {
  if (has_bias) bias = loader.floats(name + ".bias", {outputs}) + rows.begin;
}

OutputLinear::OutputLinear(const Loader& loader, const std::string& name, int64_t inputs,
                           bool has_bias)
    : weight_(loader.matrix(loader.tensors.matrix(name + ".weight", loader.width, inputs),
                            loader.ranks.part_of(inputs))),
      bias_(has_bias ? loader.floats(name + ".bias", {loader.width}) : nullptr) {}

Output OutputLinear::of(const Pass& pass, const RowList& x) const {
  return {[this, &pass, x](Range columns, const cpu::Epilogue& to) {
            pass.multiply({{x, pass.count(), cpu::columns_of(*weight_, columns), to}});
          },
          bias_, x.dtype, weight_->depth};
}

int64_t GatheredLinear::add(const Loader& loader, const StoredMatrix& stored, Precision precision) {
  const Ranks& ranks = loader.ranks;
  parts_.emplace_back(loader, stored, ranks.part_of(stored.rows), precision);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const Range own = ranks.part_of(stored.rows, rank);
    columns_by_rank_[rank].push_back({columns_ + own.begin, columns_ + own.end});
  }
  return std::exchange(columns_, columns_ + stored.rows);
}

void GatheredLinear::run(const Pass& pass, const RowList& x, int64_t rows,
                         const RowList& out) const {
  std::vector<cpu::ProductJob> jobs;
  jobs.reserve(parts_.size());
  for (const Range own : columns_by_rank_[pass.ranks.rank()])
    jobs.push_back(parts_[jobs.size()].job(x, rows, from_column(out, own.begin)));
  pass.multiply(std::move(jobs));
  pass.ranks.gather(out, [&](int rank) { return Share{{0, rows}, columns_by_rank_[rank]}; });
}

}  // namespace plait::runtime
