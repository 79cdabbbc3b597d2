// The link profile: check the arguments, then run.
#include "link/link.h"

#include "cuda/backend.h"
#include "ops/operands.h"

using namespace plait;
using namespace plait::ops;

namespace {

constexpr int64_t kMostBytes = 1 << 30;
constexpr int64_t kMostMessages = 1 << 16;

void require_within(const char* name, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, name, " is ", value, "; expected ", least, " to ", most);
}

void require_sound(const plait_link_probe& probe, const plait_group& group) {
  require_within("transfer", probe.transfer, PLAIT_PUT, PLAIT_GET);
  require_within("active", probe.active, 0, group.size() - 1);
  require_within("passive", probe.passive, 0, group.size() - 1);
  require(probe.active != probe.passive, "active and passive are both ", probe.active,
          "; a link has two ends");
  require_within("blocks", probe.blocks, 1, PLAIT_MAX_LINK_BLOCKS);
  require_within("count", probe.count, 1, 1 << 20);
  const int64_t most = kMostBytes / probe.blocks;
  require_within("staging_bytes", probe.staging_bytes, 1, most);
  require_within("engine_bytes", probe.engine_bytes, 0,
                 core::min(most, kMostMessages / probe.blocks * probe.staging_bytes));
  require_within("shared_bytes", probe.shared_bytes, probe.engine_bytes == 0 ? 1 : 0,
                 most - probe.engine_bytes);
  const core::Device device = device_of("probe", probe.device, probe.device_index);
  if (device.kind == PLAIT_CPU) return;
  group.require_reach(device);
  require(probe.engine_bytes == 0, "engine_bytes is ", probe.engine_bytes,
          ", but the engine carries only host memory");
  require(probe.shared_bytes % 16 == 0 && probe.staging_bytes % 16 == 0, "shared_bytes is ",
          probe.shared_bytes, " and staging_bytes is ", probe.staging_bytes,
          "; a GPU needs multiples of 16");
  require_within("shared_bytes", probe.shared_bytes, 16,
                 cuda::kWindowBytes / probe.blocks / 128 * 128);
  require_within("staging_bytes", probe.staging_bytes, 16,
                 cuda::machine().gpus[device.index].shared_bytes);
}

}  // namespace

plait_status plait_measure_link(const plait_link_probe* probe, int64_t* cycles, double* clock_rate,
                                plait_group* group) {
  return guard("measure_link", group, [&] {
    require_struct("probe", probe);
    require(group != nullptr, "group is missing");
    require(cycles != nullptr && clock_rate != nullptr, "cycles or clock_rate is missing");
    require_sound(*probe, *group);
    const link::Timing timing = link::measure(*probe, *group);
    std::copy_n(timing.cycles.begin(), probe->blocks, cycles);
    *clock_rate = timing.clock_rate;
  });
}
