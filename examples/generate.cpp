// Generates from a model's folder with no Python. It takes token ids, and prints those that follow.
//
//   c++ -std=c++20 examples/generate.cpp $(plait config --cflags --libs) -o generate
//   ./generate SmolLM2-135M-Instruct 504 3575 282 4649 314      # "The capital of France is"
//
// The folder has a config.json and one model.safetensors, which is not quantised. The library reads
// no JSON itself, so this uses nlohmann's (Debian's nlohmann-json3-dev).
#include <plait/model.h>
#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <plait/plait.hpp>
#include <sstream>

namespace {

using nlohmann::json;

constexpr int64_t kMostTokens = 32;

// The library only points to names and values, so they are kept here until the model has loaded.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder) : path_(folder / "model.safetensors") {
    std::ifstream config_file(folder / "config.json"), file(path_, std::ios::binary);
    if (!config_file || !file)
      throw std::runtime_error(folder.string() + " lacks config.json or model.safetensors");
    config = json::parse(config_file);
    const json flat = config.flatten();  // its names are like /rope_scaling/factor
    for (const auto& [pointer, value] : flat.items()) {
      std::string name = pointer.substr(1);
      std::ranges::replace(name, '/', '.');
      settings_.push_back(
          {keep(name), keep(value.is_string() ? value.get<std::string>() : value.dump())});
    }
    // The file starts with its header's length. The header says where each tensor is, after it.
    uint64_t length = 0;
    file.read(reinterpret_cast<char*>(&length), sizeof length);
    json header;
    file >> header;
    header.erase("__metadata__");
    for (const auto& [name, entry] : header.items())
      add_tensor(name, entry, sizeof length + length);
  }

  [[nodiscard]] plait_model_source source() const {
    return {sizeof(plait_model_source), settings_.data(), std::ssize(settings_), tensors_.data(),
            std::ssize(tensors_)};
  }

  json config;

 private:
  const char* keep(const std::string& text) { return texts_.emplace_back(text).c_str(); }

  void add_tensor(const std::string& name, const json& entry, uint64_t start) {
    const std::map<std::string, plait_dtype> types = {
        {"F32", PLAIT_FP32}, {"F16", PLAIT_FP16}, {"BF16", PLAIT_BF16}, {"I64", PLAIT_INT64}};
    const auto type = types.find(entry.at("dtype"));
    const auto shape = entry.at("shape").get<std::vector<int64_t>>();
    if (type == types.end() || shape.size() > 3)
      throw std::runtime_error(name + " is " + entry.dump());
    plait_stored_tensor& tensor = tensors_.emplace_back();
    tensor.name = keep(name);
    tensor.values.dtype = type->second;
    tensor.values.rank = static_cast<int32_t>(shape.size());
    std::ranges::copy(shape, tensor.values.shape);
    tensor.values.file = path_.c_str();
    tensor.values.offset =
        static_cast<int64_t>(start + entry.at("data_offsets").at(0).get<uint64_t>());
  }

  std::filesystem::path path_;
  std::deque<std::string> texts_;
  std::vector<plait_setting> settings_;
  std::vector<plait_stored_tensor> tensors_;
};

void print_event(void* has_ended, const plait_event* event) {
  if (event->kind == PLAIT_NEW_TOKEN) std::cout << event->token << ' ' << std::flush;
  if (event->kind == PLAIT_NOT_FINITE) std::cerr << "the logits are not finite";
  *static_cast<bool*>(has_ended) = event->kind != PLAIT_NEW_TOKEN;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: generate FOLDER TOKEN...");
  std::vector<int32_t> prompt(argc - 2);
  for (char** word = argv + 2; int32_t& token : prompt) {
    if (std::istringstream text(*word++); !(text >> token) || !text.eof())
      throw std::runtime_error(text.str() + " is no token id");
  }

  const Checkpoint checkpoint(argv[1]);
  const plait_model_source source = checkpoint.source();
  plait_model* model = nullptr;
  plait::throw_on_error(plait_model_load(&source, nullptr, &model, nullptr));
  const std::unique_ptr<plait_model, void (*)(plait_model*)> owner(model, plait_model_free);

  std::vector<int32_t> stop_tokens;
  for (const json& token : checkpoint.config.value("eos_token_id", json()))
    stop_tokens.push_back(token);
  plait_request request = {};  // which is greedy
  request.struct_size = sizeof request;
  request.prompt = prompt.data();
  request.prompt_tokens = std::ssize(prompt);
  request.max_tokens = kMostTokens;
  request.stop_tokens = stop_tokens.data();
  request.stop_count = std::ssize(stop_tokens);
  int64_t number = 0;
  plait::throw_on_error(plait_model_submit(model, &request, &number));

  bool has_ended = false;
  const plait_listener listener = {sizeof listener, print_event, nullptr, &has_ended, nullptr};
  while (!has_ended) plait::throw_on_error(plait_model_step(model, &listener, nullptr));
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
