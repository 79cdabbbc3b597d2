// How many cores this process may really use.
#pragma once

#include <string>

namespace plait::core {

// The affinity mask's size, lowered to the cgroup's CPU quota.
int usable_cores();

// The tightest CPU quota, in whole cores, from the cgroup that `membership_file` names up to
// `root`, in either cgroup version. Zero where there is none.
int cgroup_quota(const std::string& membership_file, const std::string& root);

}  // namespace plait::core
