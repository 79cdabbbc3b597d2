// How the ranks of one host come to share memory that has no name in any file system.
//
// The first of them makes it, and hands its descriptor to the others over an abstract Unix socket,
// which is gone when they have all come. Each side makes sure that the other belongs to the same
// user.
#pragma once

#include <string>
#include <vector>

#include "comm/waiter.h"
#include "core/descriptor.h"

namespace plait::comm {

using core::check_system;
using core::Descriptor;

inline constexpr size_t kLongestName = 96;

// `ranks` are those of this host, in order, with `rank` among them. The memory starts as zeros.
Descriptor share_memory(const std::string& name, const std::vector<int>& ranks, int rank,
                        int64_t bytes, const Timeout& timeout);

// Equal for two processes just when they can meet in this way.
std::string host_identity();

// One that no other job will choose.
std::string random_name();

}  // namespace plait::comm
