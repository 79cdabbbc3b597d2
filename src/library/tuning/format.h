// The tuning file's text, and what it holds. docs/tuning.md shows an example.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/plan.h"
#include "tuning/key.h"
#include "tuning/text.h"

namespace plait::tuning {

inline constexpr int kFormatVersion = 1;

struct Entry {
  core::Plan plan;
  std::string version;  // of the library that found it
  double microseconds = 0;
};

using Entries = std::map<Key, Entry>;

struct Contents {
  // By stamp: "cpu" or "gpu", then the model and the kernels.
  std::map<std::string, Entries, CaselessOrder> machines;
  // Damaged lines become comments too, so that writing the file again loses nothing.
  std::vector<std::string> comments;
  std::string damage;  // what was wrong with the first such line
};

plait_device device_of(std::string_view stamp);

// Throws if it is no tuning file, or has a later format.
Contents parse(std::string_view text);
std::string format(const Contents& contents);

}  // namespace plait::tuning
