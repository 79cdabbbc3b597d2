// Every operator's edge cases against the reference. It uses the public interface alone, and needs
// no Python, so the same cases run in `plait check`, in CTest and under emulators.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plait/plait.h"

namespace plait::check {

struct Result {
  std::string subject;  // an operator, or a promise
  std::string label;    // the case
  double error;         // as a share of what is allowed: at most 1 passes
};

std::vector<Result> run(plait_device device, std::string_view only = {});

}  // namespace plait::check
