// Looks up the tuner's plans for a step's calls. No plan can change a bit.
#pragma once

#include <functional>
#include <span>

#include "cpu/product_job.h"
#include "tuning/table.h"

namespace plait::runtime {

// The keys are those of the public operators, so `plait_tune` can search for them.
class Plans {
 public:
  using Watcher = std::function<void(const tuning::Key&)>;

  Plans(const core::Context& context, const Watcher& watcher)
      : context_(context), watcher_(watcher) {}

  [[nodiscard]] const core::Context& untuned() const { return context_; }

  [[nodiscard]] core::Context for_key(const auto& make_key) const {
    if (watcher_) watcher_(make_key());
    core::Context context = context_;
    tuning::consult(context, {}, make_key);
    return context;
  }

  // Several products in one fork-join count as the grouped product that is most like them.
  [[nodiscard]] core::Context for_products(std::span<const cpu::ProductJob> jobs) const {
    return for_key([&] {
      int64_t rows = 0, columns = 0;
      const cpu::WeightMatrix* widest = &jobs[0].weight;
      for (const cpu::ProductJob& job : jobs) {
        rows += job.rows;
        columns += job.weight.columns;
        if (job.weight.columns > widest->columns) widest = &job.weight;
      }
      const bool is_grouped = jobs.size() > 1;
      if (is_grouped)
        columns = core::min(core::divide_up(columns, tuning::kTunedExperts), widest->columns);
      return tuning::Key{{tuning::linear_op(widest->format, is_grouped), jobs[0].x.dtype,
                          tuning::Layout::kDense, true},
                         {core::divide_up(rows, std::ssize(jobs)), widest->depth, columns}};
    });
  }

 private:
  const core::Context& context_;
  const Watcher& watcher_;
};

}  // namespace plait::runtime
