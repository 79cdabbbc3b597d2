// Takes an array by way of its __dlpack__ method.
#pragma once

#include "frontend.h"

namespace plait::python {

inline constexpr const char* kOnlyCopies = "it exports only copies of itself";

struct Exported {
  const nb::dlpack::dltensor* tensor;
  const char* unwritable;  // why it must not be written, or null
  nb::object owner;
};

Exported export_array(const char* name, nb::handle array);

}  // namespace plait::python
