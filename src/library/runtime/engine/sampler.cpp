#include "runtime/engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <numeric>

#include "core/error.h"
#include "cpu/dispatch.h"
#include "runtime/series.h"

namespace plait::runtime {
namespace {

using core::require;

int64_t padded(size_t vocabulary) { return core::round_up(static_cast<int64_t>(vocabulary), 32); }

void require_within(const char* name, double value, double least, double most) {
  require(value >= least && value <= most, name, " is ", value, "; expected ", least, " to ", most);
}

// SplitMix64's finaliser.
uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// From 0 to below 1. It has no state, so nothing that happens beside a request can shift it.
double random_fraction(uint64_t seed, int64_t position) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t bits = scrambled(scrambled(seed + kGoldenRatio) + position * kGoldenRatio);
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

// A weight and its token in one integer. The likelier is the greater, and of equals the lower
// token.
uint64_t ranked(float weight, size_t token) {
  return uint64_t{std::bit_cast<uint32_t>(weight)} << 32 | ~static_cast<uint32_t>(token);
}
float weight_of(uint64_t candidate) {
  return std::bit_cast<float>(static_cast<uint32_t>(candidate >> 32));
}

// Fills `best` with the largest values, the largest first.
void find_largest(std::span<const float> values, std::span<plait_token_value> best) {
  for (size_t token = 0; token < values.size() && !best.empty(); ++token) {
    size_t place = std::min(token, best.size());
    for (; place > 0 && values[token] > best[place - 1].value; --place) {
      if (place < best.size()) best[place] = best[place - 1];
    }
    if (place < best.size()) best[place] = {static_cast<int32_t>(token), values[token]};
  }
}

Sampler::Choice describe(std::span<const float> logits, cpu::Softmax softmax, int32_t token,
                         std::span<plait_token_value> alternatives) {
  if (!(softmax.total >= 1)) return {};
  const double log_total = series::log(softmax.total);
  const auto logprob_of = [&](double logit) {
    return static_cast<float>(logit - softmax.largest - log_total);
  };
  find_largest(logits, alternatives);
  for (plait_token_value& alternative : alternatives)
    alternative.value = logprob_of(alternative.value);
  return {true, {token, logprob_of(logits[token])}};
}

cpu::Softmax softmax_of(std::span<const float> logits, float scale, float* terms) {
  return cpu::kernels().exponentiate(logits.data(), std::ssize(logits), scale, terms);
}

}  // namespace

Sampler::Sampler(const plait_sampling& settings, int64_t vocabulary) : settings_(settings) {
  require_within("temperature", settings.temperature, 0, 1e30);
  require_within("top_p", settings.top_p, 0, 1);
  require_within("min_p", settings.min_p, 0, 1);
  require(settings.top_k >= 0, "top_k is ", settings.top_k,
          "; expected 0, for all tokens, or more");
  if (settings.repetition_penalty != 0)
    require_within("repetition_penalty", settings.repetition_penalty, 1e-3, 1e3);
  require_within("presence_penalty", settings.presence_penalty, -1e3, 1e3);
  require_within("frequency_penalty", settings.frequency_penalty, -1e3, 1e3);
  require(settings.bias_count >= 0 && settings.bias_count <= vocabulary &&
              (settings.bias_count == 0 || settings.biases != nullptr),
          "bias_count is ", settings.bias_count, "; expected 0 to ", vocabulary,
          ", and as many biases");
  biases_.assign(settings.biases, settings.biases + settings.bias_count);
  for (const auto [token, value] : biases_) {
    require(token >= 0 && token < vocabulary, "logit_bias has token ", token, "; expected 0 to ",
            vocabulary - 1);
    require_within("a value of logit_bias", value, -1e6, 1e6);
  }
}

int64_t Sampler::workspace_floats(int64_t vocabulary) { return 3 * padded(vocabulary); }

Sampler::Choice Sampler::score(std::span<const float> logits, int32_t token,
                               std::span<plait_token_value> alternatives, float* workspace) {
  return describe(logits, softmax_of(logits, 1, workspace), token, alternatives);
}

Sampler::Choice Sampler::sample(std::span<const float> logits, std::span<const int32_t> history,
                                int64_t prompt_tokens, std::span<plait_token_value> alternatives,
                                float* workspace) const {
  float *const weights = workspace, *const room = workspace + padded(logits.size());
  const cpu::Softmax own = softmax_of(logits, 1, weights);
  if (!(own.total >= 1)) return {};
  const std::span<const float> adjusted = adjust(logits, history, prompt_tokens, room);
  const bool is_greedy = settings_.temperature == 0 || settings_.top_k == 1;
  const auto scale =
      static_cast<float>(is_greedy ? 1 : std::min<double>(1 / settings_.temperature, FLT_MAX));
  const cpu::Softmax softmax =
      adjusted.data() == logits.data() && scale == 1 ? own : softmax_of(adjusted, scale, weights);
  if (!(softmax.total >= 1)) return {};
  const int32_t token =
      is_greedy
          ? static_cast<int32_t>(std::ranges::find(adjusted, softmax.largest) - adjusted.begin())
          : draw({weights, logits.size()}, softmax.total, std::ssize(history),
                 reinterpret_cast<uint64_t*>(room));
  return describe(logits, own, token, alternatives);
}

// Returns the logits themselves if there is nothing to do. `room` takes twice as many floats.
std::span<const float> Sampler::adjust(std::span<const float> logits,
                                       std::span<const int32_t> history, int64_t prompt_tokens,
                                       float* room) const {
  const auto repetition =
      static_cast<float>(settings_.repetition_penalty == 0 ? 1 : settings_.repetition_penalty);
  const auto presence = static_cast<float>(settings_.presence_penalty);
  const auto frequency = static_cast<float>(settings_.frequency_penalty);
  const bool has_penalties = repetition != 1 || presence != 0 || frequency != 0;
  if (!has_penalties && biases_.empty()) return logits;
  std::ranges::copy(logits, room);
  for (const auto [token, value] : biases_) room[token] += value;
  if (!has_penalties) return {room, logits.size()};
  // For each token, 0 if it is new, and otherwise 1 more than the times that it was generated.
  float* const marks = room + padded(logits.size());
  std::fill_n(marks, logits.size(), 0.0F);
  for (const int32_t token : history) marks[token] = 1;
  for (const int32_t token : history.subspan(prompt_tokens)) ++marks[token];
  for (const int32_t token : history) {
    const float times = std::exchange(marks[token], 0.0F) - 1;
    if (times < 0) continue;
    room[token] = room[token] > 0 ? room[token] / repetition : room[token] * repetition;
    if (times > 0) room[token] -= presence + frequency * times;
  }
  return {room, logits.size()};
}

// The largest weight is 1.
int32_t Sampler::draw(std::span<const float> weights, double total, int64_t position,
                      uint64_t* room) const {
  const bool has_top_k = settings_.top_k > 0 && settings_.top_k < std::ssize(weights);
  const bool has_top_p = settings_.top_p > 0 && settings_.top_p < 1;
  // Sorting a whole vocabulary is slow. Together, the tokens below this cannot reach the top p.
  const double negligible =
      has_top_p && !has_top_k ? (1 - settings_.top_p) * total / static_cast<double>(weights.size())
                              : 0;
  const auto least =
      static_cast<float>(std::max({negligible, has_top_k ? 0 : settings_.min_p, 0x1p-40}));
  uint64_t* end = room;
  for (size_t token = 0; token < weights.size(); ++token) {
    *end = ranked(weights[token], token);
    end += weights[token] >= least ? 1 : 0;
  }
  const auto total_up_to = [&](const uint64_t* last) {
    return std::accumulate<const uint64_t*>(
        room, last, 0.0, [](double sum, uint64_t each) { return sum + weight_of(each); });
  };
  if (has_top_k) {
    uint64_t* const all = std::exchange(end, room + core::min(settings_.top_k, end - room));
    std::partial_sort(room, end, all, std::greater());
    total = total_up_to(end);
  } else if (has_top_p) {
    std::sort(room, end, std::greater());
  }
  if (has_top_k || has_top_p) {
    const double wanted = has_top_p ? settings_.top_p * total : INFINITY;
    const auto floor = static_cast<float>(settings_.min_p);
    uint64_t* kept = room;
    for (double sum = 0; kept < end && sum < wanted && weight_of(*kept) >= floor; ++kept)
      sum += weight_of(*kept);
    end = kept;
  }
  double left = random_fraction(settings_.seed, position) * total_up_to(end);
  const uint64_t* chosen = room;
  for (; chosen + 1 < end && left >= weight_of(*chosen); ++chosen) left -= weight_of(*chosen);
  return static_cast<int32_t>(~*chosen);
}

}  // namespace plait::runtime
