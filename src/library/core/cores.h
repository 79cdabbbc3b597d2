// How many cores and how much memory this process may really use.
#pragma once

#include <cstdint>
#include <string>

namespace plait::core {

// The affinity mask's size, lowered to the cgroup's CPU quota.
int usable_cores();

// The machine's bytes, lowered to the cgroup's limit.
int64_t usable_memory();

// The tightest CPU quota, in whole cores, on the cgroups of the process that `process_folder`
// describes, as /proc/self does. Zero where there is none.
int cgroup_quota(const std::string& process_folder);

}  // namespace plait::core
