// The collectives, the link profile and the tuner on a GPU, with threads as ranks on one device. It
// is built for the emulator, and for a real GPU.
#include <cuda_runtime.h>

#include <algorithm>
#include <barrier>
#include <cstdlib>
#include <functional>

#include "../cpp/collective_cases.h"
#include "../cpp/expect.h"
#include "../cpp/ranks.h"

namespace {

using plait::Group;

// One rank's stream and memory. Freeing would wait for the other ranks' kernels, so nothing is
// freed.
struct GpuMemory {
  // On the emulator, one of the caller's stream and the library's runs as late as it may, and the
  // other as early. Odd ranks have it the other way round.
  explicit GpuMemory([[maybe_unused]] int rank) {
#ifdef PLAIT_IS_EMULATED
    shim::are_new_streams_lazy = rank % 2 == 0;
    cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
    shim::are_new_streams_lazy = rank % 2 == 1;
#else
    cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
#endif
    context.stream = stream;
  }

  [[nodiscard]] Tensor put(const Floats& values, std::initializer_list<int64_t> shape) const {
    void* memory = nullptr;
    cudaMalloc(&memory, values.size() * 4 + 1);
    set(memory, values);
    return Tensor(memory, PLAIT_FP32, shape).on_cuda();
  }
  void set(void* memory, const Floats& values) const {
    if (!values.empty())
      cudaMemcpyAsync(memory, values.data(), values.size() * 4, cudaMemcpyDefault, stream);
    cudaStreamSynchronize(stream);
  }
  [[nodiscard]] Floats get(const Tensor& tensor) const {
    Floats values(tensor.shape[0] * tensor.shape[1]);
    if (!values.empty())
      cudaMemcpyAsync(values.data(), tensor.data, values.size() * 4, cudaMemcpyDefault, stream);
    cudaStreamSynchronize(stream);
    return values;
  }

  // Returns a function that replays what `calls` queued, and waits for it.
  [[nodiscard]] std::function<void()> capture(const std::function<void()>& calls) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    calls();
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&replay, graph);
    return [replay, this] {
      cudaGraphLaunch(replay, stream);
      cudaStreamSynchronize(stream);
    };
  }

  cudaStream_t stream = nullptr;
  plait::Context context;
};

bool collectives_work(const Group& group) {
  GpuMemory gpu(group.info().rank);
  return run_shapes(group, gpu, group.info().size > 3 ? 4 : 8);
}

// These sums round, and a tile of b is narrow enough to tempt the matmul to cut K another way.
bool fusing_changes_no_bit(const Group& group) {
  constexpr int64_t kM = 3;
  constexpr int64_t kN = 1032;
  constexpr int64_t kK = 1030;
  GpuMemory gpu(group.info().rank);
  Floats values = values_of(group.info().rank, kK * kN);
  for (float& value : values) value /= 7;
  const Tensor a = gpu.put(values, {kM, kK});
  const Tensor b = gpu.put(values, {kK, kN});
  const Tensor fused = gpu.put(values, {kM, kN});
  const Tensor unfused = gpu.put(values, {kM, kN});
  plait::matmul(a, b, {}, unfused, 0, gpu.context);
  plait::all_reduce(unfused, unfused, group, gpu.context);
  const plait_plan plan = {sizeof plan, 0, 520, 0};
  gpu.context.plan = &plan;
  plait::matmul_all_reduce(a, b, {}, fused, group, gpu.context);
  return gpu.get(fused) == gpu.get(unfused);
}

// A graph of one all-reduce of `count` values, over two ranks.
struct Replay {
  Replay(const GpuMemory& gpu, const Group& group, int64_t count)
      : x(gpu.put(Floats(count, 1), {1, count})),
        run(gpu.capture([&] { plait::all_reduce(x, x, group, gpu.context); })) {}

  Tensor x;
  std::function<void()> run;
};

bool graphs_replay(const Group& group) {
  const GpuMemory gpu(group.info().rank);
  const Replay replay(gpu, group, 100);
  for (int times = 0; times < 3; ++times) replay.run();
  return gpu.get(replay.x) == Floats(100, 8);
}

bool different_graphs_are_noticed(const Group& group) {
  const GpuMemory gpu(group.info().rank);
  const std::array replays = {Replay(gpu, group, 100), Replay(gpu, group, 101)};
  replays[group.info().rank].run();
  return fails_with("on the GPU, a call met a different one of rank", [&] { group.check(); });
}

bool a_missing_rank_times_out(const Group& group) {
  const GpuMemory gpu(group.info().rank);
  const Replay replay(gpu, group, 100);
  if (group.info().rank == 1) return true;
  replay.run();
  return fails_with("gave up waiting for rank 1",
                    [&] { plait::all_reduce(replay.x, replay.x, group, gpu.context); });
}

// Rank 1 leaves, and rank 0's next call must end a wait that would otherwise last two minutes.
bool a_failed_call_ends_the_wait(const Group& group) {
  static std::barrier both(2);
  const GpuMemory gpu(group.info().rank);
  const Replay replay(gpu, group, 100);
  both.arrive_and_wait();
  if (group.info().rank == 1) return true;
  const std::jthread waiting(replay.run);
  return fails_with("rank 1 has closed",
                    [&] { plait::all_reduce(replay.x, replay.x, group, gpu.context); });
}

bool links_work(const Group& group) {
  return std::ranges::all_of(std::array{PLAIT_PUT, PLAIT_GET}, [&](plait_transfer transfer) {
    plait_link_probe probe = {sizeof probe, transfer, PLAIT_CUDA, 0, 1, 0, 3, 10000, 0, 4112, 2};
    const auto [cycles, rate] = plait::measure_link(probe, group);
    probe.shared_bytes = 24;
    return std::ranges::min(cycles) > 0 && rate > 1e8 &&
           fails_with("multiples of 16", [&] { plait::measure_link(probe, group); });
  });
}

// Every candidate must give the untuned call's bits.
bool candidates_agree(const char* op, plait_dtype dtype, const std::array<int64_t, 3>& sizes,
                      const Group* group = nullptr) {
  const plait_problem problem = {
      sizeof problem, op, dtype, PLAIT_CUDA, 0, 0, 1, {sizes[0], sizes[1], sizes[2]}};
  int timed = 0;
  plait::TuneOptions options;
  options.dry_run = 1;
  options.state = &timed;
  options.report = [](void* state, const plait_candidate* candidate) {
    *static_cast<int*>(state) += candidate->dropped == nullptr                         ? 1
                                 : std::strstr(candidate->dropped, "WRONG") != nullptr ? -1000
                                                                                       : 0;
  };
  plait::tune(problem, options, group);
  return timed >= 2;
}

}  // namespace

int main() try {
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  // Streams that wait for each other must not share a hardware queue, and by default there are 8.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  if (plait::cuda_info().devices == 0) {
    std::printf("skipped: %s\n", plait::cuda_info().problem);
    return 77;
  }
  for (const int size : {1, 2, 3, 7}) EXPECT(on_every_rank(size, collectives_work));
  EXPECT(on_every_rank(2, fusing_changes_no_bit));
  EXPECT(on_every_rank(2, graphs_replay));
  EXPECT(on_every_rank(2, different_graphs_are_noticed));
  EXPECT(on_every_rank(2, a_missing_rank_times_out, nullptr, 0, 2));
  EXPECT(on_every_rank(2, a_failed_call_ends_the_wait));
  EXPECT(on_every_rank(3, links_work));
  EXPECT(candidates_agree("matmul", PLAIT_BF16, {5, 1100, 24}));
  EXPECT(candidates_agree("static_post", PLAIT_FP16, {2, 4, 1 << 15}));
  EXPECT(candidates_agree("mhc_post_pre", PLAIT_BF16, {40, 4, 64}));
  EXPECT(on_every_rank(1, [](const Group& group) {
    return candidates_agree("matmul_all_reduce", PLAIT_FP16, {40, 16, 16}, &group) &&
           candidates_agree("all_gather_matmul", PLAIT_FP16, {40, 16, 16}, &group);
  }));
  return failures != 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::printf("FAILED %s\n", error.what());
  return 1;
}
