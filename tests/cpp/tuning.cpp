// The tuner's parts: the race, the file's format, writing it, and what live calls make of it.
#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "expect.h"
#include "ranks.h"
#include "search/race.h"
#include "tuning/file.h"
#include "tuning/table.h"

namespace {

using namespace plait::tuning;
using plait::core::Plan;

// As the first release wrote it. Every later one must read this.
constexpr std::string_view kFormatOne =
    "plait-tuning 1\n"
    "# a note\n"
    "\n"
    "cpu Some CPU (family 1, model 2), avx2\n"
    "matmul dtype=bf16 layout=NT aligned=1 threads=2 ranks=1 hosts=1 sizes=16x4096x4096 M0=48 "
    "N0=128 splitK=1 workers=2 version=0.1.0 us=123.40\n"
    "matmul_all_reduce dtype=fp16 layout=NN aligned=1 threads=1 ranks=8 hosts=2 sizes=512x256x4096 "
    "commTileM=256 commTileN=512 lag=2 version=0.1.0 us=15000.00\n"
    "\n"
    "gpu Some GPU, sm_90\n"
    "static_post dtype=fp32 layout=dense aligned=0 threads=0 ranks=1 hosts=1 sizes=4x4x32768 "
    "blockDim=264 version=0.1.0 us=2.50\n";

constexpr Key kKey = {{Op::kMatmul, PLAIT_BF16, Layout::kNT, true, 2, 1, 1}, {16, 4096, 4096}};

void test_format() {
  const Contents contents = parse(kFormatOne);
  const Entries& entries = contents.machines.at("CPU some cpu (family 1, model 2), avx2");
  EXPECT(entries.size() == 2 && contents.machines.size() == 2 && contents.damage.empty());
  EXPECT(entries.at(kKey).plan ==
         Plan{.block_rows = 48, .block_columns = 128, .split_k = 1, .workers = 2});
  EXPECT(format(contents) == kFormatOne);

  std::string edited = "\xef\xbb\xbfMy tuning\r\n";
  for (const char letter : kFormatOne) {
    edited += letter == '\n'  ? " \r\n"
              : letter == ' ' ? "\t "
                              : std::string(1, static_cast<char>(std::toupper(letter)));
  }
  EXPECT(parse(edited).damage.empty() &&
         parse(edited).machines.begin()->second.at(kKey).plan == entries.at(kKey).plan);

  EXPECT(fails_with("needs a later Plait", [] { parse("plait-tuning 2\n"); }));
  EXPECT(fails_with("no tuning file", [] { parse("M,K,N\n1,2,3\n"); }));
  EXPECT(parse("").machines.empty());
  // A damaged stamp must not hand its entries to the machine above it.
  const Contents damaged = parse(std::string(kFormatOne).erase(kFormatOne.find("gpu"), 1));
  EXPECT(damaged.damage.starts_with("line 8 ") && damaged.machines.size() == 1 &&
         damaged.machines.begin()->second.size() == 2);
}

// Whatever the text, the parser refuses it or gives plans in range, which survive being written.
void fuzz_format() {
  const std::array<std::string, 12> words = {"-1",
                                             "99999999999999999999",
                                             "nan",
                                             "inf",
                                             "=",
                                             "\n",
                                             "\r",
                                             "x",
                                             std::string(1, '\0'),
                                             " lag=4",
                                             "cpu ",
                                             "plait-tuning 1\n"};
  std::minstd_rand random(1);
  int kept = 0;
  int refused = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string text(kFormatOne);
    for (unsigned edits = random() % 4 + 1; edits > 0 && !text.empty(); --edits) {
      const size_t at = random() % text.size();
      const unsigned kind = random() % 4;
      text.replace(at, kind == 0 ? random() % 200 : random() % 3,
                   kind == 1   ? words[random() % words.size()]
                   : kind == 2 ? text.substr(random() % text.size(), random() % 40)
                               : std::string(random() % 2, static_cast<char>(random())));
    }
    std::optional<Contents> contents;
    try {
      contents = parse(text);
    } catch (const plait::core::Error&) {
      ++refused;
      continue;
    }
    const Contents again = parse(format(*contents));
    EXPECT(again.damage.empty() && format(again) == format(*contents));
    for (const auto& [stamp, entries] : contents->machines) {
      for (const auto& [key, entry] : entries) {
        const Plan& plan = entry.plan;
        EXPECT(plan.lag <= 3 && std::min({plan.lag, plan.block_rows, plan.tile_rows, plan.blocks,
                                          key.sizes[0] - 1}) >= 0);
        ++kept;
      }
    }
  }
  EXPECT(kept > 10000 && refused > 100);
}

void test_nearest() {
  const auto key_with = [](auto change) {
    Key key = kKey;
    change(key);
    return key;
  };
  const auto sized = [](Sizes sizes) { return Key{kKey.kind, sizes}; };
  const Entries entries = {{kKey, {{.workers = 1}, "", 0}},
                           {sized({30, 4096, 4096}), {{.workers = 2}, "", 0}}};
  EXPECT(nearest(entries, sized({20, 4096, 4000}))->plan.workers == 1);
  EXPECT(nearest(entries, sized({24, 4096, 4096}))->plan.workers == 2);
  for (const Key& other : {sized({8, 4096, 4096}), sized({16, 6144, 6144}), sized({0, 4096, 4096}),
                           key_with([](Key& key) { key.kind.layout = Layout::kNN; }),
                           key_with([](Key& key) { key.kind.is_aligned = false; }),
                           key_with([](Key& key) { key.kind.threads = 3; }),
                           key_with([](Key& key) { key.kind.ranks = 2; }),
                           key_with([](Key& key) { key.kind.dtype = PLAIT_FP16; })}) {
    EXPECT(nearest(entries, other) == nullptr);
  }
}

// Candidate k takes 1 + k / 20, times noise. The fastest of all is wrong, and the next has bad
// luck.
void test_race() {
  for (const bool is_exhaustive : {false, true}) {
    std::minstd_rand random(2);
    std::vector<Candidate> candidates;
    candidates.reserve(60);
    for (int64_t k = 0; k < 60; ++k) candidates.push_back({{.blocks = (k + 7) % 60}});
    size_t taken = 0;
    const auto sample = [&](const Plan& plan) {
      ++taken;
      return (1 + static_cast<double>(plan.blocks) / 20) *
             (1 + static_cast<double>(random() % 100) / 1000);
    };
    const auto qualify = [&](Candidate& candidate) {
      candidate.add(sample(candidate.plan) * (candidate.plan.blocks == 1 ? 1.5 : 1));
      if (candidate.plan.blocks == 0) candidate.dropped = "wrong";
    };
    race(candidates, is_exhaustive, {qualify, sample, [](double) {}});
    EXPECT(candidates[0].plan.blocks == 1 && candidates[0].samples.size() == kSamples &&
           candidates.back().dropped == "wrong");
    EXPECT(is_exhaustive ? taken == 59 * kSamples + 1 : taken < 60 * kSamples / 5);
  }
}

void test_writers_merge(const std::string& path) {
  constexpr int kWriters = 4;
  constexpr int kEach = 10;
  for (int writer = 0; writer < kWriters; ++writer) {
    if (fork() != 0) continue;
    for (int k = 1; k <= kEach; ++k) {
      update_file(path, [&](Contents& contents) {
        contents.machines["cpu x"][{kKey.kind, {writer + 1, k, 1}}] = {{}, "1", 1};
      });
    }
    _exit(0);
  }
  for (int left = kWriters; left > 0; left -= waitpid(-1, nullptr, WNOHANG) > 0 ? 1 : 0)
    EXPECT(read_file(path).damage.empty());
  EXPECT(read_file(path).machines.at("cpu x").size() == size_t{kWriters} * kEach);

  std::ofstream(path) << "someone's notes\n";
  EXPECT(fails_with("no tuning file", [&] { update_file(path, [](Contents&) {}); }));
  EXPECT(std::filesystem::file_size(path) == 16);
}

// Runs everything on the caller's thread, and may forget all but the first task.
struct Executor : plait_executor {
  Executor() : plait_executor{sizeof(plait_executor), start, this, 4} {}

  static int32_t start(void* state, int64_t count, plait_task task, void* argument) {
    auto& self = *static_cast<Executor*>(state);
    self.workers = count;
    task(0, count == self.lazy_workers ? 1 : count, argument);
    return 0;
  }

  int64_t workers = 0;
  int64_t lazy_workers = 0;
};

void test_search_and_use() {
  Executor executor;
  plait::Context context;
  context.executor = &executor;
  const plait_problem problem = {sizeof problem, "static_post", PLAIT_FP32, PLAIT_CPU, 0, 0, 0,
                                 {3, 2, 8192}};
  const std::array<const char*, 3> plans = {"blockDim=2 stores=1", "blockDim=3 stores=1", nullptr};
  std::map<std::string, std::string> verdicts;
  plait::TuneOptions options;
  options.plans = plans.data();
  options.state = &verdicts;
  options.report = [](void* state, const plait_candidate* found) {
    (*static_cast<decltype(verdicts)*>(state))[found->plan] =
        found->dropped != nullptr ? found->dropped : "timed";
  };
  executor.lazy_workers = 3;  // fast, because it is wrong
  plait::tune(problem, options, nullptr, context);
  EXPECT(verdicts[plans[0]] == "timed" && verdicts[plans[1]].find("WRONG") != std::string::npos);
  EXPECT(plait::tuning_info().entries == 1 && plait::tuning_info().uses == 0);

  const Key key = read_file(tuning_path()).machines.begin()->second.begin()->first;
  save({}, key, {.blocks = 2}, 1);
  std::vector<float> values(9 * 9000 + 2);
  const auto workers_for = [&](int64_t width) {
    plait::static_post({values.data(), {3, width}}, {values.data(), {2}},
                       {values.data() + 3 * width, {6, width}}, context);
    return executor.workers;
  };
  EXPECT(workers_for(8192) == 2 && workers_for(9000) == 2 && plait::tuning_info().uses == 2);
  context.blocks = 4;
  EXPECT(workers_for(8192) == 4 && plait::tuning_info().uses == 2);

  options.progress = [](void* /*state*/, double done) { return done > 0.1 ? 1 : 0; };
  EXPECT(fails_with("interrupted", [&] { plait::tune(problem, options); }));
  EXPECT(plait::tuning_info().entries == 1);
}

}  // namespace

int main() try {
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("plait-test-" + std::to_string(getpid()));
  setenv("PLAIT_TUNING", (folder / "new" / "tuning.txt").c_str(), 1);
  test_format();
  fuzz_format();
  test_nearest();
  test_race();
  test_writers_merge(folder / "merged.txt");
  test_search_and_use();
  std::filesystem::remove_all(folder);
  return failures != 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::printf("FAILED %s\n", error.what());
  return 1;
}
