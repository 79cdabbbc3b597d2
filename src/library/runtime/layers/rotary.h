// Rotary position embeddings: pairs of a head's values are turned by angles that grow with the
// position.
#pragma once

#include <vector>

#include "runtime/loading/settings.h"
#include "runtime/pass.h"

namespace plait::runtime {

struct RotarySettings {
  Settings scaling;  // rope_scaling, or rope_parameters
  double base;
  int64_t width;
  int64_t original_context;   // unless `scaling` has its own
  bool has_yarn_gain = true;  // where `scaling` does not give one
};

// The config's rope_scaling, or else its rope_parameters.
Settings rotary_scaling_in(const Settings& settings);

class Rotary {
 public:
  explicit Rotary(const RotarySettings& settings);

  [[nodiscard]] int64_t width() const { return 2 * std::ssize(frequencies_); }
  // How many positions the scaling is meant for, or 0 if it does not say.
  [[nodiscard]] int64_t context() const { return context_; }

  // A position's angles are `width` floats: the cosines, and then the sines.
  void find_angles(int64_t position, float* angles) const;
  // Those of all the tokens, one after another.
  [[nodiscard]] const float* angles_of(Pass& pass) const;

  // Llama pairs each value with the one half a row later. DeepSeek pairs neighbours.
  void turn_halves(const float* angles, float* row) const;
  void turn_neighbours(const float* angles, float* row, float direction = 1) const;

 private:
  void scale_as_llama3(const Settings& scaling, double original_context);
  void scale_as_yarn(const RotarySettings& settings, double original_context);

  std::vector<float> frequencies_;
  float gain_ = 1;
  int64_t context_ = 0;
};

}  // namespace plait::runtime
