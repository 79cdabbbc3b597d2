// The collectives and the link profile, with threads as ranks. It is also built with
// ThreadSanitizer.
#include <algorithm>

#include "collective_cases.h"
#include "expect.h"
#include "ranks.h"

namespace {

struct HostMemory {
  Tensor put(const Floats& values, std::initializer_list<int64_t> shape) {
    return {arrays.emplace_back(values).data(), shape};
  }
  static Floats get(const Tensor& tensor) {
    const auto* const values = static_cast<const float*>(tensor.data);
    return {values, values + tensor.shape[0] * tensor.shape[1]};
  }

  std::deque<Floats> arrays;
  plait::Context context;
};

bool collectives_work(const plait::Group& group) {
  HostMemory place;
  return run_shapes(group, place, 12);
}

// Each rank fails on other steps, several in a row among them.
bool failed_calls_are_counted(const plait::Group& group) {
  const int rank = group.info().rank;
  const auto fails = [](int each, int step) {
    return each < 3 && step < 40 && (step * step + each) % 7 < 2;
  };
  bool is_right = true;
  for (int step = 0; step <= 40; ++step) {
    auto value = static_cast<float>(step);
    const Tensor x(&value, {1});
    if (fails(rank, step) && step % 2 == 0) {
      group.skip_call();
      continue;
    }
    const plait_status status =
        plait_all_reduce(&x, fails(rank, step) ? nullptr : &x, group.get(), nullptr);
    const bool any_fails = fails(0, step) || fails(1, step) || fails(2, step);
    is_right &= any_fails
                    ? status == PLAIT_INVALID_VALUE
                    : status == PLAIT_OK && value == static_cast<float>(group.info().size * step);
  }
  return is_right;
}

plait_link_probe probe_of(plait_transfer transfer, int64_t shared_bytes, int64_t engine_bytes) {
  return {sizeof(plait_link_probe),
          transfer,
          PLAIT_CPU,
          0,
          2,
          1,
          3,
          shared_bytes,
          engine_bytes,
          1000,
          2};
}

bool links_work(const plait::Group& group) {
  bool is_right = true;
  for (const plait_transfer transfer : {PLAIT_PUT, PLAIT_GET}) {
    for (const auto& [shared, engine] :
         {std::pair{1, 0}, {0, 1}, {4001, 0}, {0, 3000}, {2500, 3333}}) {
      const auto [cycles, rate] = plait::measure_link(probe_of(transfer, shared, engine), group);
      is_right &= cycles.size() == 3 && std::ranges::min(cycles) > 0 && rate == 1e9;
    }
  }
  plait_link_probe far = probe_of(PLAIT_PUT, 16, 0);
  far.passive = 0;
  return is_right &&
         fails_with("ranks 2 and 0 share no memory", [&] { plait::measure_link(far, group); });
}

bool damage_is_found(const plait::Group& group) {
  return std::ranges::all_of(std::array{PLAIT_PUT, PLAIT_GET}, [&](plait_transfer transfer) {
    return fails_with("arrived WRONG",
                      [&] { plait::measure_link(probe_of(transfer, 64, 1777), group); });
  });
}

}  // namespace

int main() {
  for (const int size : {1, 2, 3, 8}) EXPECT(on_every_rank(size, collectives_work));
  for (const auto& [size, remote] : {std::pair{3, 3}, {5, 2}, {4, 2}}) {
    Network network(size);
    EXPECT(on_every_rank(size, collectives_work, &network, remote));
  }
  Network network(3);
  EXPECT(on_every_rank(3, failed_calls_are_counted));
  EXPECT(on_every_rank(3, failed_calls_are_counted, &network, 1));
  Network in_two_levels(4);
  EXPECT(on_every_rank(4, failed_calls_are_counted, &in_two_levels, 2));
  EXPECT(on_every_rank(3, links_work, &network, 1));
  network.damaged_bytes = 777;
  EXPECT(on_every_rank(3, damage_is_found, &network));
  return failures != 0 ? 1 : 0;
}
