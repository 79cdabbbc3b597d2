// The tuning file as live calls see it: read once, and only ever looked up.
#pragma once

#include <optional>
#include <string>

#include "core/executor.h"
#include "tuning/format.h"

namespace plait::tuning {

// In a trial's scope, this thread's calls take its plan and tell it their key. So a search times
// the very path that live calls take, and files its result where they will look.
struct Trial {
  struct Scope {
    explicit Scope(Trial& trial) { in_progress = &trial; }
    ~Scope() { in_progress = nullptr; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
  };
  static inline thread_local Trial* in_progress = nullptr;

  core::Plan plan;
  core::Plan chosen{};
  Key key{};
};

bool has_entries();
void apply_plan(core::Context& context, core::Device device, Key key);

// Gives the context the nearest entry's plan, unless its caller has set a knob.
template <class MakeKey>
void consult(core::Context& context, core::Device device, const MakeKey& make_key) {
  if (Trial::in_progress != nullptr || (context.plan == core::Plan{} && has_entries()))
    apply_plan(context, device, make_key());
}

// The entry of the same kind whose sizes' ratios to the key's have the least product, if that is
// under two. Otherwise null.
const Entry* nearest(const Entries& entries, const Key& key);

// The plan of the entry for exactly this key, if the file has one.
std::optional<core::Plan> saved_plan(core::Device device, const Key& key);

// Into the file. This process's later calls see it too.
void save(core::Device device, const Key& key, const core::Plan& plan, double seconds);

struct Summary {
  int64_t entries, uses;
  std::string problem;
};
Summary summarise();

}  // namespace plait::tuning
