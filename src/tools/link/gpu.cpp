// Between GPUs, the active rank's kernel reads or writes the passive one's exchange buffer.
#include "common/device.h"
#include "link/link.h"

namespace plait::link {

Timing measure_on_gpu(const Probe& probe, comm::Group& group) {
  const Lockstep ranks(&group);
  const devices::Device& device = devices::device(PLAIT_CUDA);
  const std::shared_ptr<void> selection = device.select(probe.device_index);
  cuda::Peers* peers = nullptr;
  group.run([&] { peers = &group.peers(probe.device_index); });

  const bool is_put = probe.transfer == PLAIT_PUT;
  const int source = is_put ? probe.active : probe.passive;
  const int target = is_put ? probe.passive : probe.active;
  const std::vector<std::byte> pattern = pattern_of(probe, 0);
  std::byte* const own = peers->window(group.rank());
  ranks.on_all_ranks([&] {
    device.synchronize();  // collectives may still be using the buffer
    if (group.rank() == source) device.copy(own, pattern.data(), pattern.size());
    if (group.rank() == target) device.fill(own, 0, pattern.size());
    device.synchronize();
  });
  Timing timing;
  ranks.on_all_ranks([&] {
    if (group.rank() != probe.active) return;
    timing.clock_rate =
        peers->time({peers->window(source), peers->window(target), probe.blocks, stride_of(probe),
                     probe.shared_bytes, probe.staging_bytes, probe.count},
                    timing.cycles);
  });
  ranks.on_all_ranks([&] {
    timing.has_wrong_bytes =
        group.rank() == target && !device.holds(own, pattern.data(), pattern.size());
  });
  return timing;
}

}  // namespace plait::link
