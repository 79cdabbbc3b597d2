#include "comm/group.h"

#include <map>
#include <numeric>

#include "comm/rendezvous.h"
#include "core/pool.h"

namespace plait::comm {

Group::Group(std::unique_ptr<Engine> engine, bool shares_memory, const Timeout& timeout)
    : rank_(engine->rank()),
      size_(engine->size()),
      links_{rank_, size_, timeout, nullptr, std::move(engine)} {
  const std::vector<Identity> identities = introduce(shares_memory);
  std::map<std::string, size_t> numbers;
  std::vector<std::vector<int>> hosts;
  for (int peer = 0; peer < size_; ++peer) {
    const auto [entry, is_new] = numbers.emplace(identities[peer].host.data(), hosts.size());
    if (is_new) hosts.emplace_back();
    hosts[entry->second].push_back(peer);
  }
  hosts_ = static_cast<int>(hosts.size());
  links_.levels = Levels(hosts);
  const std::vector<int>& neighbours = hosts[numbers[identities[rank_].host.data()]];
  connect(identities[neighbours[0]].name.data(), neighbours);
}

Group::Group(const std::string& name, int rank, int size, const Timeout& timeout)
    : rank_(rank), size_(size), links_{rank, size, timeout, nullptr, nullptr} {
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  connect(name, everyone);
}

Group::~Group() {
  if (links_.engine && links_.host->is_forked()) links_.engine->forget();
  if (links_.engine && !links_.engine->is_idle()) links_.host->abandon();
}

std::vector<Group::Identity> Group::introduce(bool shares_memory) {
  // Freed only if all goes well, as the engine may otherwise write to it at any time.
  auto& all = *new std::vector<Identity>(size_);
  Identity& own = all[rank_];
  (shares_memory ? host_identity() : random_name()).copy(own.host.data(), own.host.size() - 1);
  random_name().copy(own.name.data(), own.name.size() - 1);
  Requests requests;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    links_.engine->receive(peer, reinterpret_cast<std::byte*>(&all[peer]), sizeof own, requests);
    links_.engine->send(peer, reinterpret_cast<std::byte*>(&own), sizeof own, requests);
  }
  links_.await([](int /*peer*/) { return true; }, requests);
  return *std::unique_ptr<std::vector<Identity>>(&all);
}

// It ends with a round, so that every rank is known to be present from here on.
void Group::connect(const std::string& name, const std::vector<int>& neighbours) {
  links_.host = std::make_unique<Host>(name, neighbours, rank_, size_, links_.timeout);
  for (int index = 0; index < kChannels; ++index) channels_.emplace_back(links_, index);
  run([&] { exchange(0); });
  cores_ = links_.host->share_of_cores();
  if (host_ranks() > 1) core::limit_default_threads(cores_);
}

void Group::require_reach(core::Device device) const {
  core::require(hosts_ == 1, "the device is ", device, ", but the group is on ", hosts_,
                " hosts; between hosts, GPUs work through plait.torch and NCCL");
  core::require(size_ <= cuda::kMostPeers, "the device is ", device, ", but the group has ", size_,
                " ranks; the limit on one host's GPUs is ", cuda::kMostPeers);
  if (!peers_) return;
  core::require(peers_->device() == device.index, "the device is ", device,
                ", but this rank has joined the group on cuda:", peers_->device());
}

cuda::Peers& Group::peers(int device) {
  if (!peers_) {
    peers_ = cuda::make_peers(device, links_.timeout.limit());
    peers_->connect(rank_, exchange(peers_->ipc_handle()));
    exchange(0);  // nobody queues a wait for a rank that could not connect
  }
  return *peers_;
}

Group::CallLock::CallLock(Group& group) : group_(group) {
  if (group.links_.host->is_forked()) {
    core::fail(PLAIT_RUNTIME_ERROR,
               "the group belongs to the process that this one was forked from");
  }
  if (group.is_busy_.exchange(true, std::memory_order_acquire)) {
    core::fail(PLAIT_RUNTIME_ERROR, "the group is in use by another thread; give each its own");
  }
  if (group.peers_ && !group.is_broken()) {
    if (const std::optional<std::string> failure = group.peers_->failure())
      group.mark_broken(failure->c_str());
  }
  if (group.is_broken()) {
    group.is_busy_.store(false, std::memory_order_release);
    core::fail(PLAIT_RUNTIME_ERROR, "the group is broken: ", group.failure_);
  }
  group.links_.host->buffer(group.rank_)->is_in_call.store(true, std::memory_order_relaxed);
  group.links_.host->note_core();
}

Group::CallLock::~CallLock() {
  group_.links_.host->buffer(group_.rank_)
      ->is_in_call.store(group_.is_broken(), std::memory_order_release);
  group_.is_busy_.store(false, std::memory_order_release);
}

void Group::poll() {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_poll_ < std::chrono::milliseconds(100)) return;
  last_poll_ = now;
  if (links_.timeout.is_interrupted()) core::fail(PLAIT_RUNTIME_ERROR, "interrupted");
  links_.test_requests();
  for (int peer = 0; peer < size_; ++peer) {
    const RankBuffer* const buffer = links_.host->buffer(peer);
    if (buffer == nullptr) continue;
    const std::optional<std::string> failure = links_.host->failure_of(peer);
    if (failure && buffer->is_in_call) core::fail(PLAIT_RUNTIME_ERROR, *failure);
  }
}

void Group::require_no_failure() const {
  for (const int peer : links_.host->ranks()) {
    if (links_.host->buffer(peer)->state != RankBuffer::State::kFailed) continue;
    core::fail(PLAIT_RUNTIME_ERROR, links_.host->failure_of(peer).value_or(""));
  }
}

void Group::check() {
  const CallLock lock(*this);
  for (int peer = 0; peer < size_; ++peer) {
    const RankBuffer* const buffer = links_.host->buffer(peer);
    if (buffer == nullptr) continue;
    const std::optional<std::string> failure = links_.host->failure_of(peer);
    // One that has merely finished first is no failure, until something waits for it.
    if (!failure || buffer->state == RankBuffer::State::kClosed) continue;
    mark_broken(failure->c_str());
    core::fail(PLAIT_RUNTIME_ERROR, *failure);
  }
}

void Group::mark_broken(const char* reason) {
  links_.host->announce_failure(reason);
  if (peers_) peers_->give_up();
  failure_ = reason;
}

}  // namespace plait::comm
