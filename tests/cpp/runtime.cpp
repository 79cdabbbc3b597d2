// The runtime's C interface: bad arguments, callbacks that give up, many threads, and ranks.
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "check/tiny_model.h"
#include "expect.h"
#include "ranks.h"

namespace {

using plait::check::load;
using plait::check::score_and_sample;
using plait::check::TinyModel;

bool is_refused(plait_status status, const char* words) {
  return status != PLAIT_OK && std::strstr(plait_last_error(), words) != nullptr;
}

plait_status try_to_load(const TinyModel& tiny, const plait_model_options* options = nullptr) {
  const plait_model_source source = tiny.source();
  plait_model* model = nullptr;
  const plait_status status = plait_model_load(&source, options, &model, nullptr);
  plait_model_free(model);
  return status;
}

// Whatever one setting or one tensor is changed to, the model loads and runs, or is refused.
void test_damaged_sources(TinyModel (*make)()) {
  TinyModel tiny = make();
  int loaded = 0, refused = 0;
  const auto attempt = [&] {
    if (try_to_load(tiny) != PLAIT_OK) return void(++refused);
    ++loaded;
    plait_model_options options = {};
    options.cache_bytes = 1 << 26;
    EXPECT(!score_and_sample(load(tiny, options).get(), 13).empty());
  };
  for (plait_setting& setting : tiny.settings) {
    const char* const original = setting.value;
    for (const char* const value : {"0", "1", "-3", "16777216", "1e300", "nan", "", "null"}) {
      setting.value = value;
      attempt();
    }
    setting.value = original;
  }
  for (size_t index = 0; index < tiny.tensors.size(); ++index) {
    plait_stored_tensor& tensor = tiny.tensors[index];
    const plait_stored_tensor original = tensor;
    if (index % 5 == 0) tensor.values.dtype = static_cast<plait_dtype>(4 + index % 8);
    if (index % 5 == 1) tensor.values.shape[0] = index % 2 == 0 ? -1 : INT64_MAX;
    if (index % 5 == 2) tensor.values.file = index % 2 == 0 ? "/dev/null" : "no such file";
    if (index % 5 == 3) tensor.scales = tensor.values;
    if (index % 5 == 4) tensor.values.rank = 4;
    EXPECT(try_to_load(tiny) != PLAIT_OK);
    tensor = original;
  }
  EXPECT(loaded > 10 && refused > 100);
}

void test_bad_arguments() {
  const TinyModel tiny = TinyModel::qwen3_moe();
  plait_model_options options = {};
  EXPECT(is_refused(try_to_load(tiny, &options), "options.struct_size is 0"));
  options.struct_size = sizeof options;
  options.progress = [](void* /*state*/, int64_t done, int64_t /*total*/) {
    return done > 0 ? 1 : 0;
  };
  EXPECT(is_refused(try_to_load(tiny, &options), "abandoned"));
  EXPECT(is_refused(plait_model_step(nullptr, nullptr, nullptr), "model is missing"));
  const auto model = load(tiny, {});
  const int32_t token = TinyModel::kVocabulary;
  plait_request request = {};
  request.struct_size = sizeof request;
  int64_t number = 0;
  EXPECT(is_refused(plait_model_submit(model.get(), &request, &number), "the prompt is empty"));
  request.prompt = &token;
  request.prompt_tokens = 1;
  EXPECT(is_refused(plait_model_submit(model.get(), &request, &number), "has token 67"));
  EXPECT(is_refused(plait_model_cancel(model.get(), 1), "which no request has had"));
  const void* message = nullptr;
  size_t bytes = 0;
  EXPECT(
      is_refused(plait_model_follow(model.get(), 0, &message, &bytes, nullptr), "this is rank 0"));
}

// Other threads submit, interrupt steps and cancel, while this one's requests keep their bits.
void test_threads() {
  const auto model = load(TinyModel::deepseek_v4(), {});
  const std::vector<uint32_t> expected = score_and_sample(model.get());
  std::atomic<int> interrupted = 0;
  const auto disturb = [&] {
    const std::vector<int32_t> prompt(140, 3);
    const plait_listener impatient = {sizeof impatient, nullptr, [](void* /*state*/) { return 1; },
                                      nullptr, nullptr};
    for (int round = 0; round < 5; ++round) {
      std::vector<float> logits(prompt.size() * TinyModel::kVocabulary);
      plait_request request = {};
      request.struct_size = sizeof request;
      request.prompt = prompt.data();
      request.prompt_tokens = std::ssize(prompt);
      request.logits = logits.data();
      int64_t number = 0;
      plait::throw_on_error(plait_model_submit(model.get(), &request, &number));
      interrupted +=
          is_refused(plait_model_step(model.get(), &impatient, nullptr), "interrupted") ? 1 : 0;
      plait::throw_on_error(plait_model_cancel(model.get(), number));
    }
  };
  {
    const std::jthread first(disturb), second(disturb);
    while (interrupted == 0) std::this_thread::yield();
    EXPECT(score_and_sample(model.get()) == expected);
  }
}

// Through an engine alone, every rank is a host of its own.
void test_ranks(const TinyModel& tiny, int size, int64_t prompt_tokens, bool are_hosts) {
  const std::vector<uint32_t> expected = score_and_sample(load(tiny, {}).get(), prompt_tokens);
  const auto is_right = [&](const plait::Group& group) {
    plait_model_options options = {};
    options.group = group.get();
    const auto model = load(tiny, options);
    if (group.info().rank == 0) {
      const bool is_same = score_and_sample(model.get(), prompt_tokens) == expected;
      return plait_model_announce(model.get(), "done", 4) == PLAIT_OK && is_same;
    }
    const void* message = nullptr;
    size_t bytes = 0;
    return plait_model_follow(model.get(), 1, &message, &bytes, nullptr) == PLAIT_OK &&
           std::string_view(static_cast<const char*>(message), bytes) == "done";
  };
  Network network(size);
  EXPECT(on_every_rank(size, is_right, are_hosts ? &network : nullptr, are_hosts ? size : 0));
}

}  // namespace

int main() try {
  plait_set_num_threads(3);
  test_bad_arguments();
  test_threads();
  for (const auto make : {TinyModel::deepseek_v4, TinyModel::qwen3_moe}) {
    test_damaged_sources(make);
    for (const int size : {2, 8}) test_ranks(make(), size, 36, false);
    test_ranks(make(), 2, 100, true);
  }
  return failures != 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::printf("FAILED %s\n", error.what());
  return 1;
}
