// The pieces under the operators: overlap, cgroup limits and the pool.
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "core/cores.h"
#include "core/executor.h"
#include "core/overlap.h"
#include "expect.h"

using namespace plait::core;

namespace {

std::multiset<std::byte*> bytes_of(const View& view) {
  std::multiset<std::byte*> bytes;
  for (int64_t i = 0; i < view.count(); ++i) {
    for (int64_t k = 0; k < size_of(view.dtype); ++k) bytes.insert(view.locate(i, view.rank()) + k);
  }
  return bytes;
}

void overlap_agrees_with_counting() {
  std::vector<std::byte> memory(4096);
  std::mt19937 random(0);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto random_view = [&] {
    View view = dense_view(&memory[2048 + between(-40, 40)],
                           between(0, 1) == 0 ? PLAIT_FP32 : PLAIT_BF16, {});
    for (int axis = between(0, 3); axis > 0; --axis) {
      view.shape.push_back(between(1, 4));
      view.strides.push_back(between(-12, 12));
    }
    return view;
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const View a = random_view();
    const View b = random_view();
    const auto of_a = bytes_of(a);
    bool shared = false;
    for (std::byte* byte : bytes_of(b)) shared = shared || of_a.contains(byte);
    EXPECT(overlaps(a, b) == shared);
    EXPECT(overlaps_itself(a) || std::set(of_a.begin(), of_a.end()).size() == of_a.size());
  }
}

void cgroup_limits_are_found() {
  const auto root =
      std::filesystem::temp_directory_path() / ("plait-cgroup-" + std::to_string(getpid()));
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  write("self", "0::/pod/task\n");
  write("pod/task/cpu.max", "max 100000\n");
  EXPECT(cgroup_quota(root / "self", root) == 0);
  write("pod/cpu.max", "250000 100000\n");
  EXPECT(cgroup_quota(root / "self", root) == 3);
  write("self", "5:cpuset:/other\n4:cpu,cpuacct:/not/mounted/here\n");
  write("cpu/cpu.cfs_quota_us", "200000\n");
  write("cpu/cpu.cfs_period_us", "100000\n");
  EXPECT(cgroup_quota(root / "self", root) == 2);
  std::filesystem::remove_all(root);
}

void the_pool_runs_each_task_once_for_many_callers() {
  set_pool_threads(5);
  std::atomic<int> wrong = 0;
  const auto call_often = [&] {
    for (int round = 0; round < 500; ++round) {
      std::vector<int> runs(round % 23);
      Executor().for_each(std::ssize(runs), 5, [&](int64_t task, int64_t) { ++runs[task]; });
      for (const int count : runs) wrong += count == 1 ? 0 : 1;
      if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  };
  std::thread other(call_often);
  call_often();
  other.join();
  EXPECT(wrong == 0);
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): which fails the test, as it should
  overlap_agrees_with_counting();
  cgroup_limits_are_found();
  the_pool_runs_each_task_once_for_many_callers();
  return failures != 0;
}
