// All that a layer needs to set itself up: the config, the tensors, and a place in the cache.
#pragma once

#include <string>

#include "runtime/cache_layout.h"
#include "runtime/loading/settings.h"
#include "runtime/loading/weights.h"
#include "runtime/ranks.h"

namespace plait::runtime {

struct Loader {
  const float* floats(const std::string& name, const core::Shape& shape) const {
    return weights.floats(tensors.array(name, shape));
  }

  [[nodiscard]] Norm norm(const std::string& name, int64_t size) const {
    return {floats(name + ".weight", {size}), size, norm_eps};
  }

  [[nodiscard]] const Matrix* matrix(const StoredMatrix& stored, Range columns,
                                     Precision precision = Precision::kAsAsked) const {
    return weights.matrices(stored, {&columns, 1}, precision)[0];
  }

  const Settings& settings;
  StoredTensors& tensors;
  Weights& weights;
  CacheLayout& cache;
  const Ranks& ranks;
  plait_dtype dtype;  // of the activations and the cache
  int64_t width;      // of the residual
  int64_t vocabulary;
  float norm_eps;
};

}  // namespace plait::runtime
