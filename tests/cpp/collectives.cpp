// The collectives, with threads as ranks. It is also built with ThreadSanitizer.
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include <unistd.h>

#include "expect.h"
#include "plait/plait.hpp"

namespace {

using plait::Tensor;
using Floats = std::vector<float>;

// An engine that copies as late as it may, straight from the sender's memory to the receiver's. A
// buffer that was reused too soon therefore shows.
class Network {
 public:
  explicit Network(int size) : ends_(size) {}

  plait_engine engine(int rank) {
    ends_[rank] = {this, rank};
    return {sizeof(plait_engine),
            rank,
            static_cast<int>(ends_.size()),
            &ends_[rank],
            send,
            receive,
            test,
            nullptr};
  }

 private:
  struct End {
    Network* network;
    int rank;
  };
  struct Message {
    void* data;
    size_t bytes;
    bool is_done;
  };
  struct Wire {
    std::deque<Message*> sends, receives;
  };

  static const char* send(void* state, int32_t peer, const void* data, size_t bytes,
                          void** request) {
    const auto& [network, rank] = *static_cast<End*>(state);
    const std::scoped_lock lock(network->mutex_);
    *request = network->wires_[{rank, peer}].sends.emplace_back(
        new Message{const_cast<void*>(data), bytes, false});
    return nullptr;
  }

  static const char* receive(void* state, int32_t peer, void* data, size_t bytes, void** request) {
    const auto& [network, rank] = *static_cast<End*>(state);
    const std::scoped_lock lock(network->mutex_);
    *request = network->wires_[{peer, rank}].receives.emplace_back(new Message{data, bytes, false});
    return nullptr;
  }

  static const char* test(void* state, void* request, int32_t* is_done) {
    Network& network = *static_cast<End*>(state)->network;
    const std::scoped_lock lock(network.mutex_);
    auto* const message = static_cast<Message*>(request);
    for (auto& [ends, wire] : network.wires_) {
      auto& [sends, receives] = wire;
      if (sends.empty() || receives.empty() || (sends[0] != message && receives[0] != message))
        continue;
      if (sends[0]->bytes != receives[0]->bytes) return "the sizes differ";
      std::memcpy(receives[0]->data, sends[0]->data, sends[0]->bytes);
      sends[0]->is_done = receives[0]->is_done = true;
      sends.pop_front();
      receives.pop_front();
    }
    *is_done = message->is_done ? 1 : 0;
    if (message->is_done) delete message;
    return nullptr;
  }

  std::mutex mutex_;
  std::vector<End> ends_;
  std::map<std::pair<int, int>, Wire> wires_;
};

// Small whole numbers, so that every order of summing gives the same answer.
Floats values_of(int seed, int64_t count) {
  std::minstd_rand random(seed + 1);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 15) - 7;
  return values;
}

Floats product_of(const Floats& a, const Floats& b, int64_t m, int64_t n, int64_t k, Floats sums) {
  for (int64_t i = 0; i < m * n; ++i) {
    for (int64_t j = 0; j < k; ++j) sums[i] += a[i / n * k + j] * b[j * n + i % n];
  }
  return sums;
}

// Every operator on one shape. Returns whether all were right.
bool run_shape(const plait::Group& group, int64_t m, int64_t n, int64_t k,
               const plait::Context& context) {
  const auto [unused, rank, size, hosts, host_ranks] = group.info();
  const int64_t first = m / size * rank + std::min<int64_t>(rank, m % size);
  const int64_t own = m / size + (rank < m % size ? 1 : 0);
  const auto share = [&](const Floats& all, int64_t width) {
    return Floats(all.begin() + first * width, all.begin() + (first + own) * width);
  };
  const Floats a = values_of(rank, m * k);
  const Floats b = values_of(rank + 100, k * n);
  const Floats bias = values_of(200, n);
  Floats biases(m * n);
  for (int64_t i = 0; i < m * n; ++i) biases[i] = bias[i % n];
  Floats total = biases;
  Floats sum_of_a(m * k);
  for (int peer = 0; peer < size; ++peer) {
    const Floats theirs = values_of(peer, m * k);
    total = product_of(theirs, values_of(peer + 100, k * n), m, n, k, total);
    for (int64_t i = 0; i < m * k; ++i) sum_of_a[i] += theirs[i];
  }
  const Tensor left(a.data(), {m, k});
  const Tensor right(b.data(), {k, n});
  const Tensor added(bias.data(), {n});

  Floats reduced = values_of(rank, m * k);
  Floats scattered(own * k, -99);
  Floats gathered(m * k, -99);
  plait::all_reduce({reduced.data(), {m, k}}, {reduced.data(), {m, k}}, group, context);
  plait::reduce_scatter(left, {scattered.data(), {own, k}}, group, context);
  plait::all_gather({scattered.data(), {own, k}}, m, {gathered.data(), {m, k}}, group, context);
  const bool is_right =
      reduced == sum_of_a && scattered == share(sum_of_a, k) && gathered == sum_of_a;

  Floats whole(m * n, -99);
  Floats part(own * n, -99);
  Floats after(m * n, -99);
  gathered.assign(m * k, -99);
  plait::matmul_all_reduce(left, right, added, {whole.data(), {m, n}}, group, context);
  plait::matmul_reduce_scatter(left, right, added, {part.data(), {own, n}}, group, context);
  plait::all_gather_matmul({scattered.data(), {own, k}}, right, added, m, {after.data(), {m, n}},
                           Tensor(gathered.data(), {m, k}), group, context);
  return is_right && whole == total && part == share(total, n) && gathered == sum_of_a &&
         after == product_of(sum_of_a, b, m, n, k, biases);
}

bool run_rank(const plait::Group& group) {
  std::minstd_rand random(7);  // the same on every rank
  const auto up_to = [&](unsigned most) { return static_cast<int64_t>(random() % (most + 1)); };
  bool is_right = true;
  for (int round = 0; round < 12; ++round) {
    // Only rank 0's plan may count.
    const plait_plan plan = {sizeof plan, up_to(24) + group.info().rank, up_to(3) * 13, up_to(3)};
    plait::Context context;
    context.plan = &plan;
    const int64_t m = round == 0 ? 0 : up_to(round % 3 == 0 ? 4 : 40);
    const int64_t n = round == 1 ? 0 : up_to(50);
    const int64_t k = round == 2 ? 0 : round == 4 ? 300 : up_to(30);
    is_right &= run_shape(group, m, n, k, context);
  }
  return is_right;
}

// The first `remote` ranks are reached by the engine alone.
bool run_group(int size, int remote) {
  Network network(size);
  std::atomic<bool> is_right = true;
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      plait::GroupOptions options;
      options.timeout = 120;
      options.link = rank < remote ? PLAIT_LINK_ENGINE : PLAIT_LINK_AUTO;
      const std::string name = "test-" + std::to_string(getpid());
      const plait::Group group = remote == 0
                                     ? plait::Group::from_name(name.c_str(), rank, size, options)
                                     : plait::Group::from_engine(network.engine(rank), options);
      const bool is_placed = group.info().hosts == remote + (remote < size ? 1 : 0);
      if (!run_rank(group) || !is_placed) is_right = false;
    });
  }
  ranks.clear();
  return is_right;
}

}  // namespace

int main() {
  for (const int size : {1, 2, 3, 8}) EXPECT(run_group(size, 0));
  EXPECT(run_group(3, 3));
  EXPECT(run_group(5, 2));
  return failures != 0 ? 1 : 0;
}
