// A plan as text, such as "M0=48 N0=128". Where a knob means what one of the Ascend search's does,
// it has that one's name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/plan.h"
#include "tuning/key.h"
#include "tuning/text.h"

namespace plait::tuning {

struct Knob {
  std::string_view name;
  int64_t core::Plan::* member;
  int64_t most;
};

// Those that have an effect on the operator there.
std::vector<Knob> knobs_of(Op op, plait_device device);

// Throws unless the setting is one of `knobs`, and in range.
void set_knob(core::Plan& plan, const Setting& setting, const std::vector<Knob>& knobs);

core::Plan parse_plan(std::string_view text, const std::vector<Knob>& knobs);
std::string format_plan(const core::Plan& plan, const std::vector<Knob>& knobs);

}  // namespace plait::tuning
