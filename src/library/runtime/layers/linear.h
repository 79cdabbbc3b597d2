// Linear layers, in the three ways in which ranks split them.
#pragma once

#include "runtime/loading/loader.h"
#include "runtime/pass.h"

namespace plait::runtime {

// This rank's rows of a weight, and so its columns of the result.
struct Linear {
  Linear() = default;
  Linear(const Loader& loader, const StoredMatrix& stored, Range rows,
         Precision precision = Precision::kAsAsked);
  // From `name`.weight and `name`.bias.
  Linear(const Loader& loader, const std::string& name, int64_t outputs, int64_t inputs, Range rows,
         bool has_bias = false);

  [[nodiscard]] int64_t columns() const { return weight->columns; }
  [[nodiscard]] cpu::ProductJob job(const RowList& x, int64_t rows, const RowList& out) const {
    return {x, rows, *weight, {out, bias}};
  }

  const Matrix* weight = nullptr;
  const float* bias = nullptr;
};

// A sublayer's last product, back to the residual's width. A rank has a part of K.
class OutputLinear {
 public:
  OutputLinear(const Loader& loader, const std::string& name, int64_t inputs,
               bool has_bias = false);

  // `x` starts at this rank's part.
  [[nodiscard]] Output of(const Pass& pass, const RowList& x) const;

 private:
  const Matrix* weight_;
  const float* bias_;
};

// Products of one input, all of whose results every rank needs. Each computes a share of them, and
// they exchange those. The results stand side by side.
class GatheredLinear {
 public:
  explicit GatheredLinear(const Ranks& ranks) : columns_by_rank_(ranks.size()) {}

  // Returns the column at which its results start.
  int64_t add(const Loader& loader, const StoredMatrix& stored,
              Precision precision = Precision::kAsAsked);

  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] const Linear& first_part() const { return parts_[0]; }
  void run(const Pass& pass, const RowList& x, int64_t rows, const RowList& out) const;

 private:
  std::vector<Linear> parts_;
  std::vector<std::vector<Range>> columns_by_rank_;
  int64_t columns_ = 0;
};

}  // namespace plait::runtime
