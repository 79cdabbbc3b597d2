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
