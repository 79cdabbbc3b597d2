// A model's config.json. Each way of reading a value refuses a bad one by its name.
#pragma once

#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "plait/model.h"

namespace plait::runtime {

class Settings {
 public:
  static constexpr int64_t kMostSize = 1 << 24;

  explicit Settings(std::span<const plait_setting> settings);

  // The settings of a nested object, or the items of a list.
  [[nodiscard]] Settings within(std::string_view name) const;
  [[nodiscard]] bool is_empty() const;
  [[nodiscard]] int64_t count_items() const;

  // A setting that is null counts as absent, except here.
  [[nodiscard]] bool is_null(std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }

  // Each takes the value of an absent setting. Without one, the setting must be there.
  [[nodiscard]] std::string text(std::string_view name,
                                 std::optional<std::string> otherwise = {}) const;
  [[nodiscard]] bool flag(std::string_view name, bool otherwise = false) const;
  [[nodiscard]] double number(std::string_view name, std::optional<double> otherwise = {},
                              double least = 0, double most = 1e30) const;
  [[nodiscard]] int64_t size(std::string_view name, std::optional<int64_t> otherwise = {},
                             int64_t least = 1, int64_t most = kMostSize) const;
  // Which of the values that the runtime implements it has. Absent, it has the first.
  size_t choice(std::string_view name, std::initializer_list<std::string_view> implemented) const;

  // For a value that is wrong, and for one that only the runtime lacks.
  [[noreturn]] void refuse(std::string_view name, const std::string& expected) const;
  [[noreturn]] void lack(std::string_view name, const std::string& implemented) const;

 private:
  using Values = std::map<std::string, std::string, std::less<>>;

  [[nodiscard]] const std::string* find(std::string_view name) const;
  [[nodiscard]] std::string describe(std::string_view name) const;

  std::shared_ptr<const Values> values_;
  std::string prefix_;
};

}  // namespace plait::runtime
