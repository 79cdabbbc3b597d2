#include "link/link.h"

namespace plait::link {

Timing measure(const Probe& probe, comm::Group& group) {
  const Lockstep ranks(&group);
  ranks.agree("measure_link",
              {probe.transfer, probe.device, probe.active, probe.passive, probe.blocks,
               probe.shared_bytes, probe.engine_bytes, probe.staging_bytes, probe.count});
  ranks.on_all_ranks([&] {
    core::require(probe.engine_bytes == 0 || group.links().engine, "engine_bytes is ",
                  probe.engine_bytes, ", but this group has no engine");
    core::require(probe.shared_bytes == 0 || group.rank() != probe.active ||
                      group.links().host->buffer(probe.passive) != nullptr,
                  "shared_bytes is ", probe.shared_bytes, ", but ranks ", probe.active, " and ",
                  probe.passive, " share no memory");
  });
  const Timing own =
      probe.device == PLAIT_CPU ? measure_on_cpu(probe, group) : measure_on_gpu(probe, group);
  std::vector<Timing> all;
  group.run([&] { all = group.exchange(own); });
  if (all[probe.active].has_wrong_bytes || all[probe.passive].has_wrong_bytes) {
    core::fail(PLAIT_RUNTIME_ERROR, "bytes that a ", probe.transfer == PLAIT_PUT ? "put" : "get",
               " of rank ", probe.active, " moved between it and rank ", probe.passive,
               " arrived WRONG");
  }
  return all[probe.active];
}

}  // namespace plait::link
