// Deals the rows of a `linear` to the matrices that multiply them, and describes those.
#pragma once

#include <span>
#include <vector>

#include "cpu/product_job.h"
#include "cpu/staging.h"

namespace plait::cpu {

// Throws unless each of these rows of the result names an expert, or none.
void require_experts(const core::LinearCall& call, Range rows);

// A plain `linear` has one expert, with every row.
class ExpertRows {
 public:
  ExpertRows(const core::LinearCall& call, Range rows);

  [[nodiscard]] int64_t experts() const { return std::ssize(ends_) - 1; }
  // The numbers of the result's rows, in order. Those of expert -1 are zero.
  [[nodiscard]] std::span<const int64_t> of(int64_t expert) const {
    return {rows_.data() + (expert < 0 ? 0 : ends_[expert]), rows_.data() + ends_[expert + 1]};
  }
  // The row of x that a row of the result comes from.
  [[nodiscard]] int64_t source_of(int64_t row) const { return row / uses_; }

 private:
  std::vector<int64_t> rows_, ends_;
  int64_t uses_;
};

class ExpertWeights {
 public:
  ExpertWeights(const core::Weight& weight, const core::Executor& executor)
      : weight_(weight),
        codes_(weight.packed == nullptr ? weight.codes : core::View{}, executor),
        scales_(weight.packed == nullptr ? weight.scales : core::View{}, executor) {}

  [[nodiscard]] WeightMatrix of(int64_t expert) const;

 private:
  const core::Weight& weight_;
  AdjacentRows codes_, scales_;
};

}  // namespace plait::cpu
