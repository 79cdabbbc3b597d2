// A mixture of experts: each token goes through a few of many feed-forward networks.
//
// Every rank has a part of every expert, so all have equal work whichever experts are chosen. To
// keep the same bits, the results are added up by slices of K first: a slice's sum runs over the
// token's experts in the order of their numbers, and then the slices are added in pairs.
#pragma once

#include "runtime/layers/mlp.h"
#include "runtime/layers/router.h"

namespace plait::runtime {

struct ExpertSettings {
  RouterSettings router;
  int64_t hidden;
  bool has_shared_expert = false;  // which every token takes, with a weight of 1
  float limit = 0;
};

class Experts final : public Sublayer {
 public:
  Experts(const Loader& loader, const std::string& name, const ExpertSettings& settings);

  Output run(Pass& pass, const RowList& x) const override;
  [[nodiscard]] int64_t widest_row_bytes(plait_dtype /*dtype*/) const override {
    return 4 * settings_.hidden * (settings_.router.chosen + 1);
  }

 private:
  struct Expert {
    GatedLinear input;
    std::vector<const Matrix*> down;  // for each of this rank's slices
  };

  // Each use of an expert by a token is a row. They are sorted by expert.
  struct Dealt {
    std::vector<std::pair<const Expert*, Range>> rows_of_experts;
    const int64_t* tokens;
    const float* weights;
    RowList hidden{};
  };

  void add_expert(const Loader& loader, const StoredMatrix& gate, const StoredMatrix& up,
                  const StoredMatrix& down);
  Dealt deal(Pass& pass, const Route* routes) const;
  void add_up(Pass& pass, const Dealt& dealt, Range columns, const cpu::Epilogue& to) const;
  void add_up_slice(const Dealt& dealt, size_t slice, Range columns, const RowList& sums,
                    float* workspace) const;

  ExpertSettings settings_;
  Router router_;
  std::vector<Range> slices_;
  std::vector<Expert> experts_;  // the shared one is last
  int64_t product_floats_ = 0;   // the workspace that any slice of any of them needs
};

}  // namespace plait::runtime
