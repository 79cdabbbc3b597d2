#include "core/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <thread>
#include <vector>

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
  return min(divide_up(quota, period), PLAIT_MAX_THREADS);
}

int64_t memory_limit_in(const std::string& folder, bool is_version_2) {
  int64_t bytes = 0;
  std::ifstream(folder + (is_version_2 ? "/memory.max" : "/memory.limit_in_bytes")) >> bytes;
  return bytes;
}

bool is_listed(const std::string& word, const std::string& list) {
  return ("," + list + ",").find("," + word + ",") != std::string::npos;
}

// mountinfo writes spaces and backslashes as three octal digits.
std::string unescape(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at)
    path.replace(at, 4, 1,
                 static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  return path;
}

struct Mount {
  std::string root;  // the cgroup that the folder shows
  std::string folder;
  bool is_version_2;
};

// Those that may hold `controller`.
std::vector<Mount> cgroup_mounts(const std::string& process_folder, const std::string& controller) {
  std::vector<Mount> mounts;
  std::ifstream file(process_folder + "/mountinfo");
  for (std::string line; std::getline(file, line);) {
    std::istringstream stream(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(stream), {});
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type == "cgroup2" || (type == "cgroup" && is_listed(controller, fields.back())))
      mounts.push_back({unescape(fields[3]), unescape(fields[4]), type == "cgroup2"});
  }
  return mounts;
}

// The process's cgroup, as a path below the mount's folder. Empty if it is not below that.
std::string cgroup_below(const Mount& mount, const std::string& process_folder,
                         const std::string& controller) {
  std::ifstream file(process_folder + "/cgroup");
  const std::string root = mount.root == "/" ? "" : mount.root;
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    const bool matches =
        mount.is_version_2 ? controllers.empty() : is_listed(controller, controllers);
    if (matches && path.starts_with(root + "/")) return path.substr(root.size());
  }
  return {};
}

// The least limit above zero, from the process's cgroups up to their roots.
int64_t tightest_limit(const std::string& process_folder, const std::string& controller,
                       int64_t (*limit_in)(const std::string& folder, bool is_version_2)) {
  int64_t tightest = 0;
  for (const Mount& mount : cgroup_mounts(process_folder, controller)) {
    std::string path = cgroup_below(mount, process_folder, controller);
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      const int64_t limit = limit_in(mount.folder + path, mount.is_version_2);
      if (limit > 0 && (tightest == 0 || limit < tightest)) tightest = limit;
    }
  }
  return tightest;
}

}  // namespace

int cgroup_quota(const std::string& process_folder) {
  return static_cast<int>(tightest_limit(process_folder, "cpu", quota_in));
}

int64_t usable_memory() {
  const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  const int64_t limit = tightest_limit("/proc/self", "memory", memory_limit_in);
  return limit > 0 ? min(limit, installed) : installed;
}

int64_t available_memory() {
  const auto bytes_in = [](const char* path, const std::string& label, int64_t otherwise) {
    std::ifstream file(path);
    int64_t kibibytes = 0;
    for (std::string word; file >> word;) {
      if (word == label && file >> kibibytes) return kibibytes << 10;
    }
    return otherwise;
  };
  return min(usable_memory() - bytes_in("/proc/self/status", "RssAnon:", 0),
             bytes_in("/proc/meminfo", "MemAvailable:", INT64_MAX));
}

int physical_cores(const cpu_set_t& allowed, const std::string& cpu_folder) {
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::string path = cpu_folder;
    std::ifstream(path.append("/cpu").append(siblings).append("/topology/thread_siblings_list")) >>
        siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
}

int share_of_cores(const cpu_set_t& own, std::span<const cpu_set_t> masks) {
  double share = 1e-6;  // so that thirds add up
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &own)) continue;
    const auto has_core = [=](const cpu_set_t& mask) { return CPU_ISSET(core, &mask) != 0; };
    share += 1 / static_cast<double>(std::ranges::count_if(masks, has_core));
  }
  share *= physical_cores(own) / std::max<double>(CPU_COUNT(&own), 1);
  const int quota = cgroup_quota("/proc/self");
  if (quota > 0) share = std::min(share, quota / static_cast<double>(masks.size()));
  return std::clamp(static_cast<int>(share), 1, PLAIT_MAX_THREADS);
}

int usable_cores() {
  auto cores = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = physical_cores(allowed);
  const int quota = cgroup_quota("/proc/self");
  if (quota > 0) cores = std::min(cores, quota);
#endif
  return std::clamp(cores, 1, PLAIT_MAX_THREADS);
}

}  // namespace plait::core
