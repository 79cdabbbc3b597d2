// Turns one step's logits into tokens and events. Nothing about a sequence changes until the whole
// step has run, so a step that is interrupted can simply be run again.
#pragma once

#include "core/executor.h"
#include "runtime/engine/scheduler.h"
#include "runtime/rows.h"

namespace plait::runtime {

class Harvest {
 public:
  Harvest(std::span<const Scheduler::Turn> turns, const Step& step, int64_t vocabulary);

  // Scores or samples some of the step's wanted rows.
  void choose(Range rows, const RowList& logits, const core::Context& context);
  // For the requests that asked for them.
  void copy_logits(Range rows, const RowList& logits, const std::set<int64_t>& cancelled) const;

  // Advances the sequences. The events point into this object.
  std::vector<plait_event> commit();

  int64_t drafted = 0, accepted = 0;

 private:
  struct Wanted {
    const Scheduler::Turn* turn;
    int64_t position;
    std::span<const int32_t> history;  // up to that position, drafts included
    std::vector<plait_token_value> alternatives;
    Sampler::Choice choice{};
  };

  void commit_turn(const Scheduler::Turn& turn, std::span<const Wanted> rows,
                   std::vector<plait_event>& events);

  std::span<const Scheduler::Turn> turns_;
  int64_t vocabulary_;
  std::vector<Wanted> wanted_;
  std::deque<std::vector<int32_t>> with_drafts_;
};

}  // namespace plait::runtime
