// The ranks that a model is split over, and its exchanges between them. A model in one process is a
// single rank, for which every exchange does nothing.
//
// A sublayer's last product is split along K, at the slices that `linear` adds in pairs anyway, so
// 1, 2, 4 and 8 ranks make the same sums. All that comes before it is split to match.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "runtime/plans.h"
#include "runtime/rows.h"

namespace plait::runtime {

// A product that is yet to be run, because its results go straight to where they are needed.
struct Output {
  // Writes some columns of this rank's partial sums, for every token. They start a group of
  // columns, and the first of them goes to the epilogue's column 0.
  std::function<void(Range columns, const cpu::Epilogue& to)> multiply;
  const float* bias = nullptr;
  // Of a product that is much like it, for the tuner. A depth of 0 means that none is.
  plait_dtype dtype = PLAIT_FP32;
  int64_t depth = 0;
  bool is_only_copied = false;  // so no arithmetic can hide the link. All the ranks must agree
};

// Some columns of some rows of an array.
struct Share {
  Range rows;
  std::vector<Range> columns;
};

class Ranks {
 public:
  explicit Ranks(comm::Group* group)
      : group_(group), rank_(group ? group->rank() : 0), size_(group ? group->size() : 1) {}

  // The same ranks, which hand each `gather` to `runner`.
  using Runner = std::function<void(const std::function<void()>& gather)>;
  [[nodiscard]] Ranks with_gathers_run_by(Runner runner) const {
    Ranks ranks(group_);
    ranks.runner_ = std::move(runner);
    return ranks;
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int host_ranks() const { return group_ != nullptr ? group_->host_ranks() : 1; }
  [[nodiscard]] bool spans_hosts() const { return group_ != nullptr && group_->hosts() > 1; }
  [[nodiscard]] bool keeps_the_bits() const { return cpu::kSlices % size_ == 0; }

  // A rank's part of a product's K, or of its N, in whole runs of 32.
  [[nodiscard]] Range part_of(int64_t size, int rank) const { return cut(size, rank, size_); }
  [[nodiscard]] Range part_of(int64_t size) const { return part_of(size, rank_); }
  // This rank's part of K, as its slices. Some may be empty.
  [[nodiscard]] std::vector<Range> slices_of(int64_t depth) const;

  // The tokens whose residual a rank keeps. Of a few it keeps all, which saves an exchange.
  [[nodiscard]] Range tokens_of(int64_t tokens, int rank) const;

  // Adds up the ranks' outputs, for this rank's tokens. The epilogue's row 0 is the first of those.
  void sum(const Output& output, int64_t tokens, int64_t width, cpu::Epilogue to,
           const Plans& plans) const;

  // Each rank has written share_of(rank) of the array. Afterwards they all have all of it.
  // Any work that needs only this rank's share can be done `meanwhile`.
  void gather(const RowList& array, const std::function<Share(int rank)>& share_of,
              const std::function<void()>& meanwhile = {}) const;

  // Give the others rank 0's choice, or its bytes.
  [[nodiscard]] int64_t choice_of_first(int64_t own) const { return group_->exchange(own)[0]; }
  void broadcast(std::vector<std::byte>& message) const;

  // Every exchange happens inside `body`. First the ranks check that they all have this `identity`
  // and are at this call. If `is_patient`, that wait has no time limit.
  void together(int64_t identity, bool is_patient, const std::function<void()>& body) const;

  // For the pauses in long work. Throws if a rank has gone.
  void poll() const {
    if (size_ > 1) group_->poll();
  }

 private:
  static Range cut(int64_t size, int64_t index, int64_t parts);
  void sum_everywhere(const Output& output, int64_t tokens, int64_t width,
                      const cpu::Epilogue& to) const;
  void sum_and_scatter(const Output& output, int64_t tokens, int64_t width, const cpu::Epilogue& to,
                       const Plans& plans) const;

  comm::Group* group_;
  int rank_, size_;
  Runner runner_;
};

}  // namespace plait::runtime
