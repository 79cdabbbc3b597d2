// The GPUs of one host's ranks, which read each other's memory directly.
//
// Ranks keep in step with a barrier kernel of one warp. The count of barriers is kept on the GPU,
// so a captured graph can be replayed. A barrier that fails writes the reason to host memory, and
// all later ones return at once.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/calls.h"
#include "core/executor.h"

namespace plait::cuda {

inline constexpr int kMostPeers = 16;
// As much as one wave of matmul tiles leaves in fp32.
inline constexpr int64_t kSlotBytes = 16 << 20;
inline constexpr int kSumSlots = 4;
inline constexpr int kResultSlots = 2;
inline constexpr int64_t kWindowBytes = (kSumSlots + kResultSlots) * kSlotBytes;

// What another rank needs to reach this one's memory.
struct IpcHandle {
  std::array<char, 64> handle;
  uint64_t process;  // the same for threads of one process
  std::byte* address;
  int device;
};

// Each block copies `bytes`, `count` times, by way of its shared memory.
struct LinkCopy {
  const std::byte* from;
  std::byte* to;
  int64_t blocks, stride, bytes, staging_bytes, count;
};

class Peers {
 public:
  Peers() = default;
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  virtual ~Peers() = default;

  [[nodiscard]] virtual int device() const = 0;
  [[nodiscard]] virtual IpcHandle ipc_handle() const = 0;
  virtual void connect(int rank, std::span<const IpcHandle> all) = 0;

  // Queues the call. Ranks whose `digest`s differ are making different calls.
  virtual void run(const core::CollectiveCall& call, uint64_t digest,
                   const core::Context& context) = 0;

  // Why a barrier has failed, if one has.
  [[nodiscard]] virtual std::optional<std::string> failure() const = 0;
  // Ends every wait, now and later.
  virtual void give_up() = 0;

  // For the link profile. Fills in each block's cycles, and returns the cycles in a second.
  [[nodiscard]] virtual std::byte* window(int rank) const = 0;
  virtual double time(const LinkCopy& copy, std::span<int64_t> cycles) = 0;
};

std::unique_ptr<Peers> make_peers(int device, double timeout);

}  // namespace plait::cuda
