// Frequencies and angles are rounded to fp32 wherever transformers rounds them. That is less exact
// than it could be, but it is what the models were trained with, and far into a sequence it shows.
#include "runtime/layers/rotary.h"

#include "runtime/series.h"

namespace plait::runtime {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

float period_of(int64_t pair, const RotarySettings& settings) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(settings.width);
  return static_cast<float>(series::exp(exponent * series::log(settings.base)));
}

}  // namespace

Settings rotary_scaling_in(const Settings& settings) {
  const Settings older = settings.within("rope_scaling");
  return older.is_empty() ? settings.within("rope_parameters") : older;
}

Rotary::Rotary(const RotarySettings& settings) : frequencies_(settings.width / 2) {
  for (int64_t pair = 0; float& frequency : frequencies_)
    frequency = 1 / period_of(pair++, settings);
  const Settings& scaling = settings.scaling;
  const auto original = static_cast<double>(
      scaling.size("original_max_position_embeddings", settings.original_context));
  // "dynamic" changes nothing within max_position_embeddings, which is as far as a request may go.
  enum Type : uint8_t { kDefault, kDynamic, kLinear, kLlama3, kYarn };
  const size_t type = scaling.choice(scaling.has("rope_type") ? "rope_type" : "type",
                                     {"default", "dynamic", "linear", "llama3", "yarn"});
  if (type == kLinear) {
    const auto factor = static_cast<float>(scaling.number("factor", {}, 1));
    for (float& frequency : frequencies_) frequency /= factor;
  }
  if (type == kLlama3) scale_as_llama3(scaling, original);
  if (type == kYarn) scale_as_yarn(settings, original);
}

// Slow pairs are slowed further, fast ones are kept, and those between are blended.
void Rotary::scale_as_llama3(const Settings& scaling, double original_context) {
  const auto factor = static_cast<float>(scaling.number("factor", {}, 1));
  const double low = scaling.number("low_freq_factor", {}, 1e-9);
  const double high = scaling.number("high_freq_factor", {}, low);
  for (float& frequency : frequencies_) {
    const float wavelength = 1 / frequency * static_cast<float>(kFullTurn);
    if (wavelength > original_context / low) {
      frequency /= factor;
    } else if (wavelength >= original_context / high && high > low) {
      const float turns = 1 / wavelength * static_cast<float>(original_context);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

// The same, with a blend that is linear in the pair's number, and a gain that sharpens attention.
void Rotary::scale_as_yarn(const RotarySettings& settings, double original_context) {
  const Settings& scaling = settings.scaling;
  const double factor = scaling.number(
      "factor", static_cast<double>(settings.original_context) / original_context, 1);
  context_ = static_cast<int64_t>(std::min<double>(factor * original_context, PLAIT_MAX_POSITIONS));
  const auto gain_for = [&](double strength) {
    return 0.1 * strength * series::log(std::max(factor, 1.0)) + 1;
  };
  const double above = scaling.number("mscale", 0), below = scaling.number("mscale_all_dim", 0);
  const double usual = above > 0 && below > 0 ? gain_for(above) / gain_for(below) : gain_for(1);
  gain_ =
      static_cast<float>(scaling.number("attention_factor", settings.has_yarn_gain ? usual : 1));

  // The pair that makes so many turns in the original context.
  const auto pair_that_makes = [&](const char* name, double usual_turns) {
    const double given = scaling.number(name, 0);
    const double turns = given > 0 ? given : usual_turns;
    return static_cast<double>(settings.width) *
           series::log(original_context / (turns * kFullTurn)) / (2 * series::log(settings.base));
  };
  double low = pair_that_makes("beta_fast", 32), high = pair_that_makes("beta_slow", 1);
  if (scaling.flag("truncate", true)) low = std::floor(low), high = std::ceil(high);
  low = std::max(low, 0.0);
  high = std::min(high, static_cast<double>(settings.width - 1));
  const auto span = static_cast<float>(low == high ? 0.001 : high - low);
  for (int64_t pair = 0; float& frequency : frequencies_) {
    const float kept =
        1 - std::clamp((static_cast<float>(pair) - static_cast<float>(low)) / span, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * period_of(pair++, settings));
    frequency = slowed * (1 - kept) + frequency * kept;
  }
}

void Rotary::find_angles(int64_t position, float* angles) const {
  const size_t pairs = frequencies_.size();
  for (size_t pair = 0; pair < pairs; ++pair) {
    const series::Turn turn = series::turn(static_cast<float>(position) * frequencies_[pair]);
    angles[pair] = static_cast<float>(turn.cosine) * gain_;
    angles[pairs + pair] = static_cast<float>(turn.sine) * gain_;
  }
}

const float* Rotary::angles_of(Pass& pass) const {
  return pass.shared_table(this, pass.count() * width(), [&](float* table) {
    pass.for_each(pass.count(), 8 * width(), 0, [&](int64_t token, float* /*workspace*/) {
      find_angles(pass.tokens[token].position, table + token * width());
    });
  });
}

void Rotary::turn_halves(const float* __restrict angles, float* __restrict row) const {
  const size_t pairs = frequencies_.size();
  for (size_t k = 0; k < pairs; ++k) {
    const float first = row[k], second = row[pairs + k];
    row[k] = first * angles[k] - second * angles[pairs + k];
    row[pairs + k] = second * angles[k] + first * angles[pairs + k];
  }
}

void Rotary::turn_neighbours(const float* __restrict angles, float* __restrict row,
                             float direction) const {
  const size_t pairs = frequencies_.size();
  for (size_t k = 0; k < pairs; ++k) {
    const float first = row[2 * k], second = row[2 * k + 1];
    // Written as two sums, as GCC would fuse a difference beside a sum even when told not to.
    const float sine = direction * angles[pairs + k], opposite = -direction * angles[pairs + k];
    row[2 * k] = first * angles[k] + second * opposite;
    row[2 * k + 1] = second * angles[k] + first * sine;
  }
}

}  // namespace plait::runtime
