#include "comm/host.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "comm/rendezvous.h"
#include "core/cores.h"

namespace plait::comm {
namespace {

// Every call asks for it, and getpid is a system call.
pid_t this_process = getpid();
[[maybe_unused]] const int kProcessHandler =
    pthread_atfork(nullptr, nullptr, [] { this_process = getpid(); });

}  // namespace

// A rank shows that it is alive by a lock on one byte of the memory's file. The kernel drops it
// however the process ends, and a forked child does not inherit it.
//
// Such locks belong to a whole process, and go when it closes any descriptor of the file. So ranks
// that are threads of one process share one Mapping, which keeps all their descriptors.
class Host::Mapping {
 public:
  static std::shared_ptr<Mapping> join(Descriptor memory, size_t bytes, int rank) {
    static std::mutex mutex;
    static std::map<std::pair<pid_t, ino_t>, std::weak_ptr<Mapping>> known;
    struct stat file{};
    check_system(fstat(memory, &file) == 0, "looking at shared memory");
    if (static_cast<size_t>(file.st_size) != bytes) {
      core::fail(PLAIT_RUNTIME_ERROR, "the ranks of this host run different versions of Plait");
    }
    const std::scoped_lock lock(mutex);
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Mapping>& entry = known[{getpid(), file.st_ino}];
    std::shared_ptr<Mapping> mapping = entry.lock();
    if (!mapping) entry = mapping = std::make_shared<Mapping>(memory, bytes);
    mapping->add(std::move(memory), rank);
    return mapping;
  }

  Mapping(int memory, size_t bytes)
      : bytes_(bytes), start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0)) {
    check_system(start_ != MAP_FAILED, "mapping shared memory");
  }
  ~Mapping() {
    if (!is_abandoned) munmap(start_, bytes_);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  [[nodiscard]] RankBuffer* buffers() const { return static_cast<RankBuffer*>(start_); }

  [[nodiscard]] bool is_alive(int rank) const {
    const std::scoped_lock lock(mutex_);
    flock sign = sign_of(rank);
    return own_ranks_.contains(rank) || fcntl(descriptors_[0], F_GETLK, &sign) != 0 ||
           sign.l_type != F_UNLCK;
  }

  const pid_t process = getpid();
  std::atomic<bool> is_abandoned = false;

 private:
  static flock sign_of(int rank) {
    flock sign{};
    sign.l_type = F_WRLCK;
    sign.l_whence = SEEK_SET;
    sign.l_start = rank;
    sign.l_len = 1;
    return sign;
  }

  void add(Descriptor memory, int rank) {
    const std::scoped_lock lock(mutex_);
    const flock sign = sign_of(rank);
    check_system(fcntl(descriptors_.emplace_back(std::move(memory)), F_SETLK, &sign) == 0,
                 "locking shared memory");
    own_ranks_.insert(rank);
  }

  size_t bytes_;
  void* start_;
  mutable std::mutex mutex_;
  std::vector<Descriptor> descriptors_;
  std::set<int> own_ranks_;
};

Host::Host(const std::string& name, const std::vector<int>& ranks, int rank, int size,
           const Timeout& timeout)
    : buffers_(size), ranks_(ranks), rank_(rank) {
  const size_t bytes = ranks.size() * sizeof(RankBuffer);
  mapping_ = Mapping::join(share_memory(name, ranks, rank, static_cast<int64_t>(bytes), timeout),
                           bytes, rank);
  for (size_t k = 0; k < ranks.size(); ++k) buffers_[ranks[k]] = mapping_->buffers() + k;
  cpu_set_t& allowed = buffers_[rank]->allowed_cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    std::memset(&allowed, 0xff, sizeof allowed);
  buffers_[rank]->state.store(RankBuffer::State::kPresent, std::memory_order_release);
}

Host::~Host() {
  RankBuffer::State present = RankBuffer::State::kPresent;
  if (!is_forked())
    buffers_[rank_]->state.compare_exchange_strong(present, RankBuffer::State::kClosed);
}

bool Host::is_forked() const { return this_process != mapping_->process; }

// Either the sleeper sees the store that it waits for, or the other rank sees the sleeper.
void Host::sleep_on(int rank, const std::function<bool(int)>& is_ready) const {
  RankBuffer& theirs = *buffers_[rank];
  const timespec longest = {0, std::chrono::nanoseconds(Waiter::kCheckInterval).count()};
  const uint32_t wake_ups = theirs.wake_ups;
  ++theirs.sleepers;
  if (!is_ready(rank)) syscall(SYS_futex, &theirs.wake_ups, FUTEX_WAIT, wake_ups, &longest);
  --theirs.sleepers;
  note_core();
}

void Host::wake_sleepers() const {
  RankBuffer& own = *buffers_[rank_];
  if (own.sleepers == 0) return;
  ++own.wake_ups;
  syscall(SYS_futex, &own.wake_ups, FUTEX_WAKE, PLAIT_MAX_RANKS);
}

void Host::note_core() const {
  const int core = sched_getcpu();
  if (buffers_[rank_]->core != core) buffers_[rank_]->core = core;
}

bool Host::is_core_shared() const {
  return std::ranges::any_of(ranks_, [&, core = buffers_[rank_]->core.load()](int peer) {
    return peer != rank_ && buffers_[peer]->core == core;
  });
}

int Host::share_of_cores() const {
  std::vector<cpu_set_t> masks;
  masks.reserve(ranks_.size());
  for (const int peer : ranks_) masks.push_back(buffers_[peer]->allowed_cores);
  return core::share_of_cores(buffers_[rank_]->allowed_cores, masks);
}

std::optional<std::string> Host::failure_of(int rank) const {
  const RankBuffer& buffer = *buffers_[rank];
  const auto state = [&] { return buffer.state.load(std::memory_order_acquire); };
  // A rank takes its lock before it is present, and says why it goes before it drops it.
  if (state() == RankBuffer::State::kAbsent) return std::nullopt;
  const bool is_alive = mapping_->is_alive(rank);
  const std::string name = name_ranks({rank});
  if (state() == RankBuffer::State::kFailed) return name + " failed: " + buffer.failure.data();
  if (state() == RankBuffer::State::kClosed) return name + " has closed the group";
  return is_alive ? std::nullopt : std::optional(name + " has died");
}

void Host::announce_failure(const char* message) const {
  RankBuffer& buffer = *buffers_[rank_];
  std::snprintf(buffer.failure.data(), buffer.failure.size(), "%s", message);
  buffer.state.store(RankBuffer::State::kFailed, std::memory_order_release);
}

void Host::abandon() const { mapping_->is_abandoned = true; }

}  // namespace plait::comm
