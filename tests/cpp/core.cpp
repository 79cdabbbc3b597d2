// The pieces under the operators: overlap, cgroup limits and the pool.
#include <unistd.h>

#include <algorithm>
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

void cgroup_limits_and_siblings_are_found() {
  const auto root =
      std::filesystem::temp_directory_path() / ("plait-cgroup-" + std::to_string(getpid()));
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  const auto mount = [&](const char* shown, const char* folder, const char* kind) {
    return "30 25 0:26 " + std::string(shown) + " " + (root / folder).string() + " rw shared:4 - " +
           kind + "\n";
  };
  const auto limit_version_1 = [&](const std::string& folder, const char* quota) {
    write(folder + "/cpu.cfs_quota_us", quota);
    write(folder + "/cpu.cfs_period_us", "100000\n");
  };
  // Version 2 beside version 1, under a folder with a space in its name.
  write("mountinfo", mount("/", "my\\040unified", "cgroup2 cgroup2 rw"));
  write("cgroup", "1:name=systemd:/other\n0::/pod/task\n");
  write("my unified/pod/task/cpu.max", "max 100000\n");
  EXPECT(cgroup_quota(root) == 0);
  write("my unified/pod/cpu.max", "250000 100000\n");
  EXPECT(cgroup_quota(root) == 3);
  // A container, whose mount shows only its own cgroup.
  write("mountinfo", mount("/", "cpuset", "cgroup cgroup rw,cpuset") +
                         mount("/docker/a", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"));
  limit_version_1("cpuset", "100000\n");
  limit_version_1("cpu,cpuacct", "400000\n");
  limit_version_1("cpu,cpuacct/child", "200000\n");
  write("cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n");
  EXPECT(cgroup_quota(root) == 4);
  write("cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a/child\n");
  EXPECT(cgroup_quota(root) == 2);
  // Two cores with two threads each, and a fifth CPU that says nothing of itself.
  for (int cpu = 0; cpu < 4; ++cpu)
    write("cpu" + std::to_string(cpu) + "/topology/thread_siblings_list",
          cpu % 2 == 0 ? "0,2\n" : "1,3\n");
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (const auto& [cpu, cores] : {std::pair{0, 1}, {2, 1}, {3, 2}, {1, 2}, {4, 3}}) {
    CPU_SET(cpu, &allowed);
    EXPECT(physical_cores(allowed, root) == cores);
  }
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

// More threads than one hands work to.
void a_second_step_runs_once_and_sees_all_of_the_first() {
  constexpr int kThreads = 20;
  set_pool_threads(kThreads);
  for (int round = 0; round < 200; ++round) {
    const int64_t groups = 1 + round % 3, parts = 1 + round % 19, shares = 1 + round % 7;
    std::vector<int> first(groups * parts);
    std::vector<int64_t> second(groups * shares);
    Executor().for_each_then(
        groups, parts, shares, kThreads,
        [&](int64_t group, int64_t part, int64_t) { ++first[group * parts + part]; },
        [&](int64_t group, int64_t share, int64_t) {
          second[group * shares + share] +=
              std::count(&first[group * parts], &first[group * parts] + parts, 1);
        });
    EXPECT(std::ranges::count(second, parts) == groups * shares);
  }
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): which fails the test, as it should
  overlap_agrees_with_counting();
  cgroup_limits_and_siblings_are_found();
  the_pool_runs_each_task_once_for_many_callers();
  a_second_step_runs_once_and_sees_all_of_the_first();
  return failures != 0;
}
