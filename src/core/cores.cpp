#include "core/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <thread>

#include "core/range.h"
#include "plait/plait.h"

namespace plait::core {
namespace {

// "max" in version 2 and -1 in version 1 both mean no limit, and both give zero here.
int64_t quota_in(const std::string& folder, bool is_version_2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_version_2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return 0;
  return smaller(divide_up(quota, period), PLAIT_MAX_THREADS);
}

int64_t memory_limit_in(const std::string& folder, bool is_version_2) {
  int64_t bytes = 0;
  std::ifstream(folder + (is_version_2 ? "/memory.max" : "/memory.limit_in_bytes")) >> bytes;
  return bytes;
}

// The least limit above zero, from the process's cgroup up to the root.
int64_t tightest_limit(const std::string& membership_file, const std::string& root,
                       const std::string& controller,
                       int64_t (*limit_in)(const std::string& folder, bool is_version_2)) {
  int64_t tightest = 0;
  std::ifstream file(membership_file);
  const std::string listed = "," + controller + ",";
  const std::string own_mount = root + "/" + controller;
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(listed) == std::string::npos) continue;
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      const int64_t limit = limit_in((is_version_2 ? root : own_mount) + path, is_version_2);
      if (limit > 0 && (tightest == 0 || limit < tightest)) tightest = limit;
    }
  }
  return tightest;
}

}  // namespace

int cgroup_quota(const std::string& membership_file, const std::string& root) {
  return static_cast<int>(tightest_limit(membership_file, root, "cpu", quota_in));
}

int64_t usable_memory() {
  const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  const int64_t limit =
      tightest_limit("/proc/self/cgroup", "/sys/fs/cgroup", "memory", memory_limit_in);
  return limit > 0 ? smaller(limit, installed) : installed;
}

int usable_cores() {
  auto cores = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  const int quota = cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  if (quota > 0) cores = std::min(cores, quota);
#endif
  return std::clamp(cores, 1, PLAIT_MAX_THREADS);
}

}  // namespace plait::core
