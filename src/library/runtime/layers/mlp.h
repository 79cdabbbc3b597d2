// The gated feed-forward network: down(silu(gate(x)) * up(x)).
#pragma once

#include "runtime/layers/linear.h"

namespace plait::runtime {

// Its first half, for this rank's share of the hidden values.
struct GatedLinear {
  // Adds two jobs, which each task runs one after the other. `gates` is fp32.
  void add_jobs(const RowList& x, int64_t rows, const RowList& gates, const RowList& out,
                std::vector<cpu::ProductJob>& jobs) const {
    jobs.push_back(gate.job(x, rows, gates));
    cpu::Epilogue& epilogue = jobs.emplace_back(up.job(x, rows, out)).epilogue;
    epilogue.gate = gates;
    epilogue.limit = limit;
  }

  Linear gate, up;
  float limit = 0;  // unless 0, both are clamped to it
};

class Mlp final : public Sublayer {
 public:
  Mlp(const Loader& loader, const std::string& name, int64_t hidden, bool has_biases)
      : hidden_(hidden),
        input_{{loader, name + ".gate_proj", hidden, loader.width, loader.ranks.part_of(hidden),
                has_biases},
               {loader, name + ".up_proj", hidden, loader.width, loader.ranks.part_of(hidden),
                has_biases}},
        output_(loader, name + ".down_proj", hidden, has_biases) {}

  Output run(Pass& pass, const RowList& x) const override {
    const int64_t columns = input_.up.columns();
    const RowList hidden = pass.rows(pass.dtype, columns);
    std::vector<cpu::ProductJob> jobs;
    input_.add_jobs(x, pass.count(), pass.rows(PLAIT_FP32, columns), hidden, jobs);
    pass.multiply(std::move(jobs));
    return output_.of(pass, hidden);
  }

  [[nodiscard]] int64_t widest_row_bytes(plait_dtype /*dtype*/) const override {
    return 4 * hidden_;
  }

 private:
  int64_t hidden_;
  GatedLinear input_;
  OutputLinear output_;
};

}  // namespace plait::runtime
