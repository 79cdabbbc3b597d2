#include "tuning/table.h"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>

#include "core/per_thread.h"
#include "cpu/dispatch.h"
#include "cuda/backend.h"
#include "tuning/file.h"

namespace plait::tuning {
namespace {

using core::Device;

std::string stamp_of(Device device) {
  std::string text;
  if (device.kind == PLAIT_CPU) {
    text = "cpu " + cpu::machine().model + ", " + cpu::isa();
  } else {
    const cuda::Gpu& gpu = cuda::machine().gpus[device.index];
    text = "gpu " + gpu.model + ", sm_" + std::to_string(gpu.architecture);
  }
  std::string stamp;  // spaced as the parser leaves it
  for (const std::string_view word : split(text))
    stamp.append(stamp.empty() ? "" : " ").append(word);
  return stamp;
}

// What the file has for one device, and what is wrong with that.
struct Section {
  // A model makes the same few calls again and again, and finding the nearest entry takes a while.
  const Entry* answer(const Key& key) {
    constexpr size_t kMostAnswers = 1024;
    if (entries == nullptr) return nullptr;
    if (const auto known = answers.find(key); known != answers.end()) return known->second;
    if (answers.size() == kMostAnswers) answers.clear();
    return answers[key] = nearest(*entries, key);
  }

  const Entries* entries = nullptr;
  std::string problem;
  std::map<Key, const Entry*> answers{};
};

class Table {
 public:
  Table() {
    try {
      contents_ = read_file(tuning_path());
      if (!contents_.damage.empty()) problem_ = contents_.damage + "; such lines are ignored";
    } catch (const core::Error& error) {
      problem_ = std::string(error.what()) + "; it is ignored";
    }
  }

  [[nodiscard]] bool is_blank() const { return contents_.machines.empty() && problem_.empty(); }

  [[nodiscard]] bool has_gpus() const {
    return std::ranges::any_of(contents_.machines, [](const auto& machine) {
      return device_of(machine.first) == PLAIT_CUDA;
    });
  }

  [[nodiscard]] Section section(Device device) const {
    const std::string stamp = stamp_of(device);
    const auto own = contents_.machines.find(stamp);
    Section found = {own == contents_.machines.end() ? nullptr : &own->second, problem_};
    if (found.problem.empty())
      found.problem = found.entries != nullptr ? age_of(*found.entries) : strangeness_of(stamp);
    return found;
  }

 private:
  static std::string age_of(const Entries& entries) {
    for (const auto& [key, entry] : entries) {
      if (entry.version == PLAIT_VERSION) continue;
      return "it has entries from version " + in_quotes(entry.version) +
             " of Plait, and this is " PLAIT_VERSION
             "; they are used, but `plait tune` may find faster ones";
    }
    return {};
  }

  [[nodiscard]] std::string strangeness_of(const std::string& stamp) const {
    for (const auto& [other, entries] : contents_.machines) {
      if (device_of(other) != device_of(stamp)) continue;
      return "it is for another machine, " + in_quotes(other) + ", and this is '" + stamp +
             "'; it is ignored";
    }
    return {};
  }

  Contents contents_;
  std::string problem_;
};

std::mutex mutex;
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
// Null until it is next needed. Never destroyed, as other threads may outlive main.
std::shared_ptr<const Table>& latest = *new std::shared_ptr<const Table>;
std::atomic<uint64_t> saves = 0;
std::atomic<int64_t> uses = 0;

// Each thread holds on to a table until a search has saved, so a lookup takes no lock.
struct Holding {
  std::shared_ptr<const Table> table;
  uint64_t saves_seen = 0;
  std::map<std::pair<plait_device, int32_t>, Section> sections;

  Section& section(Device device) {
    const std::pair place = {device.kind, device.index};
    const auto known = sections.find(place);
    return known != sections.end() ? known->second : sections[place] = table->section(device);
  }
};

Holding& holding() {
  auto& held = core::per_thread<Holding>();
  if (!held.table || held.saves_seen != saves.load(std::memory_order_relaxed)) {
    const std::scoped_lock lock(mutex);
    if (!latest) latest = std::make_shared<const Table>();
    held = {latest, saves, {}};
  }
  return held;
}

void warn_once(const std::string& problem) {
  static std::atomic<bool> has_warned = false;
  if (problem.empty() || has_warned.exchange(true)) return;
  std::fprintf(stderr, "plait: warning: the tuning file %s: %s\n", tuning_path().c_str(),
               problem.c_str());
}

}  // namespace

bool has_entries() { return !holding().table->is_blank(); }

void apply_plan(core::Context& context, Device device, Key key) {
  key.kind.threads = device.kind == PLAIT_CPU ? context.executor.threads() : 0;
  if (Trial* const trial = Trial::in_progress) {
    context.plan = trial->plan;
    context.chosen = &trial->chosen;
    trial->key = key;
    return;
  }
  Section& section = holding().section(device);
  warn_once(section.problem);
  if (const Entry* const entry = section.answer(key)) {
    context.plan = entry->plan;
    uses.fetch_add(1, std::memory_order_relaxed);
  }
}

const Entry* nearest(const Entries& entries, const Key& key) {
  const Entry* best = nullptr;
  double least = 2;
  const auto end = entries.lower_bound({key.kind, {key.sizes[0] * 2, 0, 0}});
  for (auto other = entries.lower_bound({key.kind, {key.sizes[0] / 2, 0, 0}}); other != end;
       ++other) {
    double distance = 1;
    for (size_t k = 0; k < key.sizes.size(); ++k) {
      const auto [low, high] = std::minmax(key.sizes[k], other->first.sizes[k]);
      distance *= low > 0 ? static_cast<double>(high) / static_cast<double>(low) : 2;
    }
    if (distance >= least) continue;
    least = distance;
    best = &other->second;
  }
  return best;
}

std::optional<core::Plan> saved_plan(Device device, const Key& key) {
  const Entries* const entries = holding().section(device).entries;
  if (entries == nullptr || !entries->contains(key)) return std::nullopt;
  return entries->at(key).plan;
}

void save(Device device, const Key& key, const core::Plan& plan, double seconds) {
  update_file(tuning_path(), [&](Contents& contents) {
    contents.machines[stamp_of(device)][key] = {plan, PLAIT_VERSION, seconds * 1e6};
  });
  const std::scoped_lock lock(mutex);
  latest.reset();
  ++saves;
}

Summary summarise() {
  std::vector<Device> devices = {{}};
  // Looking for GPUs starts their driver, which a forked child then cannot use.
  const size_t gpus = holding().table->has_gpus() ? cuda::machine().gpus.size() : 0;
  for (int32_t index = 0; index < static_cast<int32_t>(gpus); ++index)
    devices.push_back({PLAIT_CUDA, index});
  Summary summary = {0, uses, {}};
  std::vector<const Entries*> counted = {nullptr};  // GPUs of one model share their entries
  for (const Device device : devices) {
    const auto& [entries, problem, answers] = holding().section(device);
    if (summary.problem.empty()) summary.problem = problem;
    if (std::ranges::find(counted, entries) != counted.end()) continue;
    counted.push_back(entries);
    summary.entries += std::ssize(*entries);
  }
  return summary;
}

}  // namespace plait::tuning
