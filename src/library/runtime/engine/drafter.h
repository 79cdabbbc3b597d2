// Guesses a sequence's next tokens by finding its last few earlier in itself. A step checks the
// guesses, called drafts, beside the next token. A draft is accepted only if it is the token that
// is sampled anyway, so speculation changes nothing but the speed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

namespace plait::runtime {

class Drafter {
 public:
  std::vector<int32_t> draft(std::span<const int32_t> tokens, int64_t most) {
    catch_up(tokens);
    std::vector<int32_t> drafts(streak_ < patience_ ? 0 : std::min(streak_ + 1, most));
    // What is copied may run on into the drafts themselves, as when a short phrase repeats.
    for (int64_t k = 0; int32_t& token : drafts) token = tokens[guess_ + k++ % (seen_ - guess_)];
    return drafts;
  }

  // Each time that drafting loses, it waits for a longer streak before it tries again.
  void learn(int64_t drafted, int64_t accepted) {
    patience_ = 3 * accepted < drafted ? std::min(2 * patience_, kMostPatience)
                                       : std::max(patience_ - 1, kLeastPatience);
  }

 private:
  static constexpr int64_t kLeastPatience = 2, kMostPatience = 64;

  // Guesses cost nothing until they are drafted, so every token is guessed, to keep the score.
  void catch_up(std::span<const int32_t> tokens) {
    for (; seen_ < std::ssize(tokens); ++seen_) {
      const bool was_right = guess_ > 0 && tokens[guess_] == tokens[seen_];
      streak_ = was_right ? streak_ + 1 : 0;
      last_three_ = (last_three_ << 21 | static_cast<uint64_t>(tokens[seen_])) & INT64_MAX;
      const int64_t earlier = std::exchange(follower_of_[last_three_], seen_ + 1);
      guess_ = was_right ? guess_ + 1 : earlier;
    }
  }

  std::unordered_map<uint64_t, int64_t> follower_of_;  // where the token after each triple last was
  uint64_t last_three_ = 0;
  int64_t seen_ = 0;
  int64_t guess_ = 0;   // where the next token is expected to be a copy from, unless 0
  int64_t streak_ = 0;  // of right guesses
  int64_t patience_ = kLeastPatience;
};

}  // namespace plait::runtime
