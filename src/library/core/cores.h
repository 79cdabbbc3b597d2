// How many cores and how much memory this process may really use.
#pragma once

#include <sched.h>

#include <cstdint>
#include <span>
#include <string>

namespace plait::core {

// SMT siblings count once: they share the multiply-add units and the caches that kernels plan for.
int physical_cores(const cpu_set_t& allowed,
                   const std::string& cpu_folder = "/sys/devices/system/cpu");

// The affinity mask's physical cores, lowered to the cgroup's CPU quota.
int usable_cores();

// For the body of a loop that spins.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// This process's share of its cores, where all of `masks`, its own among them, compete for theirs.
int share_of_cores(const cpu_set_t& own, std::span<const cpu_set_t> masks);

// The machine's bytes, lowered to the cgroup's limit.
int64_t usable_memory();

// What this process could still take of that, beside what it and the others hold now.
int64_t available_memory();

// The tightest CPU quota, in whole cores, on the cgroups of the process that `process_folder`
// describes, as /proc/self does. Zero where there is none.
int cgroup_quota(const std::string& process_folder);

}  // namespace plait::core
