#include "tuning/format.h"

#include "tuning/knobs.h"

namespace plait::tuning {
namespace {

using core::require;
using Words = std::vector<std::string_view>;

constexpr std::string_view kSignature = "plait-tuning";
constexpr auto kDtypeNames = [] {
  std::array<std::string_view, core::kTypes.size()> names;
  std::ranges::transform(core::kTypes, names.begin(), &core::TypeInfo::name);
  return names;
}();

// Takes an entry's fields by name. What is left over are its knobs.
class Fields {
 public:
  explicit Fields(const Words& words) {
    for (size_t k = 1; k < words.size(); ++k) {
      const Setting setting(words[k]);
      if (!left.emplace(setting.name, setting).second)
        core::fail(PLAIT_INVALID_VALUE, in_quotes(setting.name), " is there twice");
    }
  }

  std::string_view text(std::string_view name) {
    const auto found = left.extract(name);
    require(!found.empty(), name, " is missing");
    return found.mapped().value;
  }

  int64_t number(std::string_view name, int64_t least, int64_t most) {
    return number_of(name, text(name), least, most);
  }

  std::map<std::string_view, Setting, CaselessOrder> left;
};

size_t choice_of(std::string_view what, std::string_view word, const auto& names) {
  const std::optional<size_t> index = index_of(word, names);
  if (!index) core::fail(PLAIT_INVALID_VALUE, in_quotes(word), " is no ", what);
  return *index;
}

Sizes sizes_of(std::string_view text) {
  const Words words = split(text, "xX");
  Sizes sizes{};
  if (words.size() != sizes.size())
    core::fail(PLAIT_INVALID_VALUE, "sizes is ", in_quotes(text), "; expected three");
  for (size_t k = 0; k < sizes.size(); ++k)
    sizes[k] = number_of<int64_t>("a size", words[k], 1, int64_t{1} << 48);
  return sizes;
}

void add_entry(const Words& words, plait_device device, Entries& entries) {
  const auto op = static_cast<Op>(choice_of("operator", words[0], kOpNames));
  Fields fields(words);
  const Key key = {
      {op, core::kTypes.at(choice_of("dtype", fields.text("dtype"), kDtypeNames)).dtype,
       static_cast<Layout>(choice_of("layout", fields.text("layout"), kLayoutNames)),
       fields.number("aligned", 0, 1) == 1, fields.number("threads", 0, PLAIT_MAX_THREADS),
       fields.number("ranks", 1, PLAIT_MAX_RANKS), fields.number("hosts", 1, PLAIT_MAX_RANKS)},
      sizes_of(fields.text("sizes"))};
  Entry entry = {
      {}, std::string(fields.text("version")), number_of("us", fields.text("us"), 0.0, 1e12)};
  const std::vector<Knob> knobs = knobs_of(op, device);
  for (const auto& [name, setting] : fields.left) set_knob(entry.plan, setting, knobs);
  entries[key] = std::move(entry);
}

std::string format_entry(const Key& key, const Entry& entry, plait_device device) {
  using std::to_string;
  const auto& [kind, sizes] = key;
  std::array<char, 32> time{};
  std::to_chars(time.begin(), time.end(), entry.microseconds, std::chars_format::fixed, 2);
  return std::string(name_of(kind.op)) + " dtype=" + core::name_of(kind.dtype) +
         " layout=" + std::string(kLayoutNames[static_cast<size_t>(kind.layout)]) +
         " aligned=" + to_string(int{kind.is_aligned}) + " threads=" + to_string(kind.threads) +
         " ranks=" + to_string(kind.ranks) + " hosts=" + to_string(kind.hosts) +
         " sizes=" + to_string(sizes[0]) + "x" + to_string(sizes[1]) + "x" + to_string(sizes[2]) +
         " " + format_plan(entry.plan, knobs_of(kind.op, device)) + " version=" + entry.version +
         " us=" + time.data() + "\n";
}

class Parser {
 public:
  void take(std::string_view line, size_t number) {
    const Words words = split(line);
    if (words.empty()) return;
    if (is_same_word(words[0], kSignature)) return take_signature(words);
    if (words[0].starts_with('#')) {
      contents_.comments.emplace_back(line);
      return;
    }
    try {
      if (has_signature_) return take_data(words);
    } catch (const core::Error& error) {
      if (contents_.damage.empty())
        contents_.damage = "line " + std::to_string(number) + " is damaged: " + error.what();
    }
    contents_.comments.push_back("# " + std::string(line));
  }

  Contents finish() {
    require(has_signature_ || contents_.comments.empty(), "it has no line '", kSignature, " ",
            kFormatVersion, "', so it is no tuning file");
    return std::move(contents_);
  }

 private:
  // It may come again, where files were joined end to end.
  void take_signature(const Words& words) {
    const int version = number_of("its format", words.size() == 2 ? words[1] : "", 1, INT32_MAX);
    require(version <= kFormatVersion, "it has format ", version, ", which needs a later Plait");
    has_signature_ = true;
    entries_ = nullptr;
  }

  void take_data(const Words& words) {
    if (is_same_word(words[0], "cpu") || is_same_word(words[0], "gpu")) {
      std::string stamp;
      for (const std::string_view word : words) stamp.append(stamp.empty() ? "" : " ").append(word);
      device_ = device_of(stamp);
      entries_ = &contents_.machines[stamp];
      return;
    }
    // This may be what is left of a stamp, and then the entries below are not the last machine's.
    if (!index_of(words[0], kOpNames)) {
      entries_ = nullptr;
      core::fail(PLAIT_INVALID_VALUE, in_quotes(words[0]), " is no operator");
    }
    require(entries_ != nullptr, "no line above it names a cpu or a gpu");
    add_entry(words, device_, *entries_);
  }

  Contents contents_;
  bool has_signature_ = false;
  Entries* entries_ = nullptr;
  plait_device device_ = PLAIT_CPU;
};

}  // namespace

plait_device device_of(std::string_view stamp) {
  return is_same_word(stamp.substr(0, 3), "gpu") ? PLAIT_CUDA : PLAIT_CPU;
}

Contents parse(std::string_view text) {
  require(!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff"),
          "it is in UTF-16; save it as UTF-8");
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  Parser parser;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    parser.take(line, number);
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
  }
  return parser.finish();
}

std::string format(const Contents& contents) {
  std::string text = std::string(kSignature) + " " + std::to_string(kFormatVersion) + "\n";
  for (const std::string& comment : contents.comments) text.append(comment).append("\n");
  for (const auto& [stamp, entries] : contents.machines) {
    text.append("\n").append(stamp).append("\n");
    for (const auto& [key, entry] : entries) text += format_entry(key, entry, device_of(stamp));
  }
  return text;
}

}  // namespace plait::tuning
