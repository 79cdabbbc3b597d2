// Chooses among the instruction-set levels that a CPU has.
//
// Linux lets a process use AMX's tiles only after it has asked, and from then on refuses small
// signal stacks to all of its threads. So we ask as late as we can: when a product is about to run
// on the tiles. Until then, that level counts as usable.
#pragma once

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "cpu/kernels.h"

namespace plait::cpu {

struct Level {
  const char* name;
  Kernels kernels;
  ProductKernels products{};
  BFloat16Product bf16_product{};
  // Returns whether its bf16 products may run. Only the highest level can need one.
  bool (*ask_permission)() = nullptr;
};

class LevelChoice {
 public:
  // `levels` has the best last. The first `allowed` of them may be used.
  LevelChoice(std::vector<Level> levels, size_t allowed)
      : levels_(std::move(levels)), chosen_(&levels_.at(allowed - 1)) {}

  // It asks for nothing, so the level's bf16 products must not be run.
  [[nodiscard]] const Level& expected() const { return *chosen_; }

  // The level for bf16 products. If permission is refused, the next lower one is used from then on.
  const Level& permitted() {
    std::call_once(asked_, [&] {
      const Level* const level = chosen_;
      if (level->ask_permission != nullptr && !level->ask_permission()) chosen_ = level - 1;
    });
    return *chosen_;
  }

 private:
  const std::vector<Level> levels_;
  std::atomic<const Level*> chosen_;
  std::once_flag asked_;
};

}  // namespace plait::cpu
