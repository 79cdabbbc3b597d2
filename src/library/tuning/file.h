// The tuning file on disk.
#pragma once

#include <functional>
#include <string>

#include "tuning/format.h"

namespace plait::tuning {

// PLAIT_TUNING, or else in the user's cache folder. Empty if there is neither.
const std::string& tuning_path();

// A file that does not exist holds nothing. Throws if it cannot be read or parsed.
Contents read_file(const std::string& path);

// Throws now if `update_file` would.
void require_writable(const std::string& path);

// Reads, changes and replaces the file under a lock, so that runs that write at once keep each
// other's entries. A reader sees all of the old file or all of the new.
void update_file(const std::string& path, const std::function<void(Contents&)>& change);

}  // namespace plait::tuning
