// Reading the words of a tuning file or a plan, in any letter case and under any locale.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace plait::tuning {

constexpr char lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter + 32) : letter;
}

constexpr bool is_same_word(std::string_view a, std::string_view b) {
  return std::ranges::equal(a, b, {}, lower, lower);
}

struct CaselessOrder {
  using is_transparent = void;
  bool operator()(std::string_view a, std::string_view b) const {
    return std::ranges::lexicographical_compare(a, b, {}, lower, lower);
  }
};

// The pieces between any of `separators`, without empty ones.
inline std::vector<std::string_view> split(std::string_view text,
                                           std::string_view separators = " \t") {
  std::vector<std::string_view> words;
  for (size_t end = 0, begin = 0; (begin = text.find_first_not_of(separators, end)) != text.npos;) {
    end = text.find_first_of(separators, begin);
    words.push_back(text.substr(begin, end - begin));
  }
  return words;
}

// For a message: short, and with nothing that a terminal would act on.
inline std::string in_quotes(std::string_view text) {
  std::string shown(text.substr(0, 60));
  std::ranges::replace_if(shown, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return "'" + shown + (shown.size() < text.size() ? "...'" : "'");
}

inline std::optional<size_t> index_of(std::string_view word, const auto& names) {
  const auto found =
      std::ranges::find_if(names, [&](std::string_view name) { return is_same_word(word, name); });
  return found == names.end() ? std::nullopt : std::optional<size_t>(found - names.begin());
}

template <class Number>
Number number_of(std::string_view name, std::string_view text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !(value >= least && value <= most)) {
    core::fail(PLAIT_INVALID_VALUE, name, " is ", in_quotes(text), "; expected a number from ",
               least, " to ", most);
  }
  return value;
}

struct Setting {
  explicit Setting(std::string_view word) : name(word.substr(0, word.find('='))) {
    if (name.size() == word.size())
      core::fail(PLAIT_INVALID_VALUE, in_quotes(word), " is not name=value");
    value = word.substr(name.size() + 1);
  }

  std::string_view name, value;
};

}  // namespace plait::tuning
