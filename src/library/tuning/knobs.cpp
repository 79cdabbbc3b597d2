#include "tuning/knobs.h"

#include "comm/host.h"

namespace plait::tuning {

using core::Plan;

std::vector<Knob> knobs_of(Op op, plait_device device) {
  const Knob rows = {"M0", &Plan::block_rows, INT32_MAX};
  const Knob columns = {"N0", &Plan::block_columns, INT32_MAX};
  const Knob split_k = {"splitK", &Plan::split_k, INT32_MAX};
  const Knob workers = {"workers", &Plan::workers, PLAIT_MAX_THREADS};
  const Knob blocks = {"blockDim", &Plan::blocks, INT32_MAX};
  const Knob stores = {"stores", &Plan::stores, Plan::kStreamingStores};
  const Knob tile_rows = {"commTileM", &Plan::tile_rows, INT32_MAX};
  const Knob tile_columns = {"commTileN", &Plan::tile_columns, INT32_MAX};
  const Knob lag = {"lag", &Plan::lag, comm::kSlots - 1};
  const bool is_gpu = device == PLAIT_CUDA;
  switch (family_of(op)) {
    case Family::kMatmul:
      return is_gpu ? std::vector{columns, split_k} : std::vector{rows, columns, split_k, workers};
    case Family::kReduction:
      return {tile_rows, tile_columns, lag};
    case Family::kGather:
      return is_gpu ? std::vector{columns, tile_rows} : std::vector{rows, columns, tile_rows, lag};
    case Family::kElementwise:
      return is_gpu ? std::vector{blocks} : std::vector{blocks, stores};
    case Family::kProjection:
      return is_gpu ? std::vector{workers} : std::vector{rows, split_k, workers};
    case Family::kLinear:
      return {rows, columns, workers};
  }
  return {};
}

void set_knob(Plan& plan, const Setting& setting, const std::vector<Knob>& knobs) {
  std::string known;
  for (const Knob& knob : knobs) {
    if (is_same_word(knob.name, setting.name)) {
      plan.*knob.member = number_of<int64_t>(knob.name, setting.value, 0, knob.most);
      return;
    }
    known.append(known.empty() ? "" : ", ").append(knob.name);
  }
  core::fail(PLAIT_INVALID_VALUE, in_quotes(setting.name),
             " is not one of this operator's knobs: ", known);
}

Plan parse_plan(std::string_view text, const std::vector<Knob>& knobs) {
  Plan plan;
  for (const std::string_view word : split(text)) set_knob(plan, Setting(word), knobs);
  return plan;
}

std::string format_plan(const Plan& plan, const std::vector<Knob>& knobs) {
  std::string text;
  for (const Knob& knob : knobs) {
    text.append(text.empty() ? "" : " ")
        .append(knob.name)
        .append("=")
        .append(std::to_string(plan.*knob.member));
  }
  return text;
}

}  // namespace plait::tuning
