// Decides which tokens each step runs, and keeps the cache within its budget.
//
// Requests start in the order in which they came, as soon as there is room for the tokens that they
// have. If they then outgrow the budget, the youngest gives up its blocks and waits again. It is
// computed again later, to the same bits, so its caller sees only a pause.
#pragma once

#include <set>

#include "runtime/engine/sequence.h"

namespace plait::runtime {

struct Limits {
  int64_t cache_bytes, step_tokens;
  bool remembers_prefixes;
};

class Scheduler {
 public:
  // A sequence's part in a step.
  struct Turn {
    Sequence* sequence;
    std::vector<int32_t> drafts{};
    int64_t count = 0;  // of tokens, with the drafts
  };

  Scheduler(const CacheLayout& layout, const Limits& limits)
      : layout_(layout), limits_(limits), allocator_(layout), prefixes_(layout) {}

  // The most tokens, up to `wanted`, that one sequence can have within the budget.
  [[nodiscard]] int64_t longest_sequence(int64_t wanted) const;

  void add(std::unique_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  void remove(const std::set<int64_t>& numbers);

  // The turns are in the order of the step's chunks.
  std::vector<Turn> choose_turns();
  Step make_step(std::span<const Turn> turns);
  // Once a step has run, and each sequence has taken its new tokens and its new position.
  void settle(std::span<const Turn> turns);

  [[nodiscard]] int64_t running() const { return std::ssize(running_); }
  [[nodiscard]] int64_t waiting() const { return std::ssize(waiting_); }
  [[nodiscard]] int64_t used_bytes() const { return allocator_.used_bytes(); }

 private:
  [[nodiscard]] int64_t bytes_for(const Sequence& sequence) const;
  void admit();
  void add_drafts(std::vector<Turn>& turns) const;
  void add_prompts(std::vector<Sequence*> reading, int64_t budget, std::vector<Turn>& turns) const;
  [[nodiscard]] bool can_wait_for(const Sequence& sequence, const Sequence& other) const;

  const CacheLayout& layout_;
  Limits limits_;
  BlockAllocator allocator_;
  PrefixCache prefixes_;
  std::vector<std::unique_ptr<Sequence>> running_;  // the oldest first
  std::deque<std::unique_ptr<Sequence>> waiting_;
};

}  // namespace plait::runtime
