// Between CPUs, a block is a worker's share of the bytes. Before each repeat the passive rank
// rewrites its window, so the bytes really cross between cores, and do not just stay in the active
// one's cache.
#include <sys/mman.h>

#include <chrono>
#include <thread>

#include "comm/rendezvous.h"
#include "cpu/dispatch.h"
#include "link/messages.h"

namespace plait::link {
namespace {

using Clock = std::chrono::steady_clock;

// The repeats that each side has come to, in front of the passive rank's bytes.
struct alignas(4096) Progress {
  alignas(128) std::atomic<int64_t> ready;
  alignas(128) std::atomic<int64_t> moved;
};

// Zeros. An engine that has failed may write to them at any time, so then they are kept.
class Pages {
 public:
  Pages(int64_t bytes, const comm::Links& links, int descriptor = -1)
      : bytes_(bytes),
        links_(links),
        start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, descriptor, 0)) {
    core::check_system(start_ != MAP_FAILED, "mapping memory");
  }
  ~Pages() {
    if (!links_.engine || links_.engine->is_idle()) munmap(start_, bytes_);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  [[nodiscard]] std::byte* get() const { return static_cast<std::byte*>(start_); }

 private:
  int64_t bytes_;
  const comm::Links& links_;
  void* start_;
};

class Side {
 public:
  Side(const Probe& probe, const comm::Links& links, int window_descriptor)
      : probe_(probe),
        links_(links),
        is_active_(links.rank == probe.active),
        is_put_(probe.transfer == PLAIT_PUT),
        bytes_(probe.blocks * stride_of(probe)),
        workers_(probe.shared_bytes > 0 ? core::min(probe.blocks, core::pool_threads()) : 1),
        window_(sizeof(Progress) + bytes_, links, window_descriptor),
        own_(bytes_, links),
        shared_staging_(probe.blocks * probe.staging_bytes, links),
        engine_staging_(probe.blocks * (probe.staging_bytes + 1) + 1, links),
        progress_(*reinterpret_cast<Progress*>(window_.get())),
        data_(is_active_ ? own_.get() : window()),
        messages_(probe, links, data_, engine_staging_.get()),
        shared_times_(probe.blocks),
        engine_times_(probe.blocks) {}

  Timing run() {
    Timing timing = {.clock_rate = 1e9};
    std::vector<std::jthread> helpers;
    for (int64_t worker = 1; worker < workers_ && is_active_; ++worker) {
      helpers.emplace_back([this, worker](const std::stop_token& stop) { help(worker, stop); });
    }
    // The first repeat touches fresh memory, and does not count.
    for (int64_t repeat = 1; repeat <= probe_.count + 1; ++repeat) {
      const std::vector<std::byte> pattern = pattern_of(probe_, repeat);
      const bool is_source = is_active_ == is_put_;
      is_source ? std::memcpy(data_, pattern.data(), bytes_) : std::memset(data_, 0, bytes_);
      is_active_ ? act(repeat) : serve(repeat);
      timing.has_wrong_bytes |= !is_source && std::memcmp(data_, pattern.data(), bytes_) != 0;
      for (int64_t block = 0; block < probe_.blocks && repeat > 1; ++block) {
        timing.cycles[block] +=
            std::chrono::nanoseconds(std::max(shared_times_[block], engine_times_[block])).count();
      }
    }
    return timing;
  }

 private:
  [[nodiscard]] std::byte* window() const { return window_.get() + sizeof(Progress); }

  void await(const std::atomic<int64_t>& counter, int64_t repeat) const {
    const int peer = is_active_ ? probe_.passive : probe_.active;
    comm::Requests none;
    links_.await([&](int rank) { return rank != peer || counter >= repeat; }, none);
  }

  void announce(std::atomic<int64_t>& counter, int64_t repeat) const {
    counter = repeat;
    links_.host->wake_sleepers();
  }

  void serve(int64_t repeat) {
    comm::Requests requests;
    messages_.serve([&] {
      probe_.shared_bytes > 0 ? announce(progress_.ready, repeat) : messages_.signal(requests);
    });
    probe_.shared_bytes > 0 ? await(progress_.moved, repeat) : messages_.await(requests);
  }

  void act(int64_t repeat) {
    if (probe_.shared_bytes > 0) {
      await(progress_.ready, repeat);
    } else {
      comm::Requests requests;
      messages_.expect_signal(requests, 0);
      messages_.await(requests);
    }
    started_.store(repeat, std::memory_order_release);
    const Clock::time_point start = Clock::now();
    // Only the calling thread may use the engine, so it does that between its own copies.
    const auto step = [&](bool may_wait) {
      if (messages_.is_done()) return;
      if (const std::optional<int64_t> block = messages_.step(may_wait))
        engine_times_[*block] = Clock::now() - start;
    };
    messages_.start();
    copy_blocks(0, start, [&] { step(false); });
    while (!messages_.is_done()) step(true);
    while (helped_.load(std::memory_order_acquire) < repeat * (workers_ - 1))
      std::this_thread::yield();
    announce(progress_.moved, repeat);
  }

  // It spins, and is no task of the pool's, so that all workers really start at once.
  void help(int64_t worker, const std::stop_token& stop) {
    for (int64_t repeat = 1; !stop.stop_requested(); std::this_thread::yield()) {
      if (started_.load(std::memory_order_acquire) < repeat) continue;
      copy_blocks(worker, Clock::now(), [] {});
      helped_.fetch_add(1, std::memory_order_release);
      ++repeat;
    }
  }

  // Blocks that share a worker take turns, a staging buffer's worth at a time.
  template <class Meanwhile>
  void copy_blocks(int64_t worker, Clock::time_point start, const Meanwhile& meanwhile) {
    const auto copy_bytes = cpu::kernels().copy_bytes;
    for (int64_t done = 0; done < probe_.shared_bytes; done += probe_.staging_bytes) {
      const int64_t bytes = core::min(probe_.staging_bytes, probe_.shared_bytes - done);
      for (int64_t block = worker; block < probe_.blocks; block += workers_) {
        const int64_t at = block * stride_of(probe_) + done;
        std::byte* const staged = shared_staging_.get() + block * probe_.staging_bytes;
        copy_bytes((is_put_ ? data_ : window()) + at, staged, bytes);
        copy_bytes(staged, (is_put_ ? window() : data_) + at, bytes);
        if (done + bytes == probe_.shared_bytes) {
          fence_.exchange(0);  // waits until the stores have landed
          shared_times_[block] = Clock::now() - start;
        }
        meanwhile();
      }
    }
  }

  const Probe& probe_;
  const comm::Links& links_;
  bool is_active_, is_put_;
  int64_t bytes_, workers_;
  Pages window_, own_, shared_staging_, engine_staging_;
  Progress& progress_;
  std::byte* data_;
  Messages messages_;
  std::vector<Clock::duration> shared_times_, engine_times_;
  std::atomic<int64_t> started_ = 0;
  std::atomic<int64_t> helped_ = 0;
  static inline thread_local std::atomic<int> fence_ = 0;
};

}  // namespace

Timing measure_on_cpu(const Probe& probe, comm::Group& group) {
  const std::string name = Lockstep(&group).from_first_rank(ShortText(comm::random_name())).text();
  const comm::Links& links = group.links();
  Timing timing;
  group.run([&] {
    if (links.rank != probe.active && links.rank != probe.passive) return;
    if (probe.shared_bytes == 0) {
      timing = Side(probe, links, -1).run();
      return;
    }
    const int64_t bytes = int64_t{sizeof(Progress)} + probe.blocks * stride_of(probe);
    timing = Side(probe, links,
                  comm::share_memory(name, {probe.passive, probe.active}, links.rank, bytes,
                                     links.timeout))
                 .run();
  });
  return timing;
}

}  // namespace plait::link
