// Connects the GPUs of one host's ranks.
//
// Their memory is kept until the process ends. CUDA forbids freeing it while a peer has it mapped,
// a captured graph may still use it, and closing a group waits for nobody.
#include "cuda/peers.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <random>

#include "cuda/exchange.h"
#include "cuda/kernels/link.h"

namespace plait::cuda {
namespace {

// Process numbers alone repeat from container to container.
uint64_t this_process() {
  static const uint64_t kSalt = std::random_device()();
  return kSalt << 32 | static_cast<uint32_t>(getpid());
}

// Loading a kernel at its first launch waits for the kernels that are running, and in one process
// those may be a rank's that waits for this one.
void require_eager_loading() {
  const char* const setting = std::getenv("CUDA_MODULE_LOADING");
  if (setting != nullptr && std::strcmp(setting, "EAGER") == 0) return;
  core::fail(PLAIT_RUNTIME_ERROR,
             "ranks that are threads of one process could deadlock on the GPU; set "
             "CUDA_MODULE_LOADING=EAGER");
}

class ConnectedPeers final : public Peers {
 public:
  ConnectedPeers(int device, double timeout) {
    const Queue queue({PLAIT_CUDA, device}, context_);
    const RelaxedCapture relaxed;
    connection_.device = device;
    connection_.barrier.timeout_nanoseconds = static_cast<int64_t>(std::min(timeout * 1e9, 1e18));
    // Ahead of the matmul's blocks, so that data moves as soon as it can.
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "asking for stream priorities");
    check(cudaStreamCreateWithPriority(&connection_.side_stream, cudaStreamNonBlocking, greatest),
          "creating a stream");
    check(cudaEventCreateWithFlags(&connection_.handover, cudaEventDisableTiming),
          "creating an event");
    for (cudaEvent_t& event : connection_.met)
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");

    void* status = nullptr;
    check(cudaHostAlloc(&status, sizeof(StatusFlags), cudaHostAllocMapped | cudaHostAllocPortable),
          "allocating host memory");
    connection_.barrier.status = new (status) StatusFlags{};
    check(cudaMalloc(&memory_, sizeof(RankBarrier) + kWindowBytes),
          "allocating the exchange buffer");
    check(cudaMemsetAsync(memory_, 0, sizeof(RankBarrier), connection_.side_stream),
          "clearing the exchange buffer");
    check(cudaStreamSynchronize(connection_.side_stream), "clearing the exchange buffer");
    check(cudaIpcGetMemHandle(&handle_, memory_), "sharing the exchange buffer");
  }

  [[nodiscard]] int device() const override { return connection_.device; }

  [[nodiscard]] IpcHandle ipc_handle() const override {
    return {std::bit_cast<std::array<char, 64>>(handle_), this_process(),
            static_cast<std::byte*>(memory_), device()};
  }

  void connect(int rank, std::span<const IpcHandle> all) override {
    const Queue queue({PLAIT_CUDA, device()}, context_);
    const RelaxedCapture relaxed;
    BarrierJob& barrier = connection_.barrier;
    barrier.rank = rank;
    barrier.ranks = static_cast<int>(all.size());
    for (int peer = 0; peer < barrier.ranks; ++peer) {
      barrier.states[peer] = static_cast<RankBarrier*>(peer == rank ? memory_ : accept(all[peer]));
    }
  }

  void run(const core::CollectiveCall& call, uint64_t digest,
           const core::Context& context) override {
    run_collective(call, connection_, digest, context);
  }

  [[nodiscard]] std::optional<std::string> failure() const override {
    for (int peer = 0; peer < connection_.barrier.ranks; ++peer) {
      const auto found =
          static_cast<Failure>(std::atomic_ref(connection_.barrier.status->failures[peer]).load());
      if (found == Failure::kNone) continue;
      return "on the GPU, " +
             std::string(found == Failure::kDisagreed ? "a call met a different one of"
                                                      : "a call gave up waiting for") +
             " rank " + std::to_string(peer);
    }
    return std::nullopt;
  }

  void give_up() override { std::atomic_ref(connection_.barrier.status->has_given_up).store(1); }

  [[nodiscard]] std::byte* window(int rank) const override { return connection_.slot(rank, 0); }

  double time(const LinkCopy& copy, std::span<int64_t> cycles) override {
    Queue queue({PLAIT_CUDA, device()}, context_);
    std::vector<int64_t> found(copy.blocks + 1);
    const size_t bytes = found.size() * sizeof(int64_t);
    auto* const results = reinterpret_cast<int64_t*>(queue.bytes(static_cast<int64_t>(bytes)));
    queue.launch(link_kernel, {copy.blocks, copy.staging_bytes}, LinkJob{copy, results});
    check(cudaMemcpy(found.data(), results, bytes, cudaMemcpyDefault), "timing the link");
    std::copy_n(found.begin(), copy.blocks, cycles.begin());
    return static_cast<double>(found.back()) * 1e9 / kCalibrationNanoseconds;
  }

 private:
  [[nodiscard]] void* accept(const IpcHandle& ipc_handle) const {
    void* address = ipc_handle.address;
    if (ipc_handle.process != this_process()) {
      check(cudaIpcOpenMemHandle(&address, std::bit_cast<cudaIpcMemHandle_t>(ipc_handle.handle),
                                 cudaIpcMemLazyEnablePeerAccess),
            "reaching another rank's GPU");
      return address;
    }
    require_eager_loading();
    if (ipc_handle.device == device()) return address;
    const cudaError_t status = cudaDeviceEnablePeerAccess(ipc_handle.device, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "reaching another rank's GPU");
    cudaGetLastError();
    return address;
  }

  core::Context context_;  // the default stream's
  Connection connection_;
  void* memory_ = nullptr;
  cudaIpcMemHandle_t handle_{};
};

}  // namespace

std::unique_ptr<Peers> make_peers(int device, double timeout) {
  return std::make_unique<ConnectedPeers>(device, timeout);
}

}  // namespace plait::cuda
