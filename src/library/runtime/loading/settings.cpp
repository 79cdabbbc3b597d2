#include "runtime/loading/settings.h"

#include <charconv>
#include <cmath>

#include "core/error.h"

namespace plait::runtime {

Settings::Settings(std::span<const plait_setting> settings) {
  Values values;
  for (size_t index = 0; index < settings.size(); ++index) {
    const auto [name, value] = settings[index];
    core::require(name != nullptr && value != nullptr, "source.settings[", index,
                  "] lacks its name or its value");
    core::require(values.emplace(name, value).second, "source.settings has ", name, " twice");
  }
  values_ = std::make_shared<const Values>(std::move(values));
}

Settings Settings::within(std::string_view name) const {
  if (has(name)) refuse(name, "an object or a list");
  Settings inner = *this;
  inner.prefix_.append(name).append(".");
  return inner;
}

bool Settings::is_empty() const {
  const auto first = values_->lower_bound(prefix_);
  return first == values_->end() || !first->first.starts_with(prefix_);
}

int64_t Settings::count_items() const {
  int64_t count = 0;
  while (values_->contains(prefix_ + std::to_string(count))) ++count;
  return count;
}

bool Settings::is_null(std::string_view name) const {
  const auto found = values_->find(prefix_ + std::string(name));
  return found != values_->end() && found->second == "null";
}

const std::string* Settings::find(std::string_view name) const {
  const auto found = values_->find(prefix_ + std::string(name));
  return found == values_->end() || found->second == "null" ? nullptr : &found->second;
}

std::string Settings::text(std::string_view name, std::optional<std::string> otherwise) const {
  if (const std::string* const value = find(name)) return *value;
  if (!within(name).is_empty()) refuse(name, "a single value");
  if (!otherwise) refuse(name, "one");
  return *otherwise;
}

bool Settings::flag(std::string_view name, bool otherwise) const {
  const std::string value = text(name, otherwise ? "true" : "false");
  if (value != "true" && value != "false" && value != "1" && value != "0")
    refuse(name, "true or false");
  return value == "true" || value == "1";
}

double Settings::number(std::string_view name, std::optional<double> otherwise, double least,
                        double most) const {
  if (otherwise && !has(name) && within(name).is_empty()) return *otherwise;
  const std::string value = text(name);
  const char* const end = value.data() + value.size();
  double parsed = NAN;
  if (std::from_chars(value.data(), end, parsed).ptr != end ||
      !(parsed >= least && parsed <= most)) {
    std::ostringstream expected;
    expected.precision(10);
    expected << "a number from " << least << " to " << most;
    refuse(name, expected.str());
  }
  return parsed;
}

int64_t Settings::size(std::string_view name, std::optional<int64_t> otherwise, int64_t least,
                       int64_t most) const {
  const double value =
      number(name, otherwise, static_cast<double>(least), static_cast<double>(most));
  if (value != std::floor(value)) refuse(name, "a whole number");
  return static_cast<int64_t>(value);
}

size_t Settings::choice(std::string_view name,
                        std::initializer_list<std::string_view> implemented) const {
  const std::string value = text(name, std::string(*implemented.begin()));
  std::string all;
  for (size_t index = 0; const std::string_view each : implemented) {
    if (each == value) return index;
    all.append(index == 0 ? "" : index + 1 < implemented.size() ? ", " : " and ").append(each);
    ++index;
  }
  lack(name, all);
}

std::string Settings::describe(std::string_view name) const {
  const std::string* const value = find(name);
  const std::string whole = prefix_ + std::string(name);
  if (value != nullptr) return "the config's " + whole + " is " + value->substr(0, 200);
  Settings inner = *this;
  inner.prefix_ = whole + ".";
  return inner.is_empty() ? "the config has no " + whole
                          : "the config's " + whole + " is a list or an object";
}

void Settings::refuse(std::string_view name, const std::string& expected) const {
  core::fail(PLAIT_INVALID_VALUE, describe(name), "; expected ", expected);
}

void Settings::lack(std::string_view name, const std::string& implemented) const {
  core::fail(PLAIT_INVALID_VALUE, describe(name), ", but the runtime implements only ", implemented,
             ". Load this model with plait.torch.from_pretrained");
}

}  // namespace plait::runtime
