// Two tiny models with seeded weights, in memory. Between them they have every layer of the
// runtime.
#pragma once

#include <deque>
#include <random>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "plait/model.h"
#include "plait/plait.hpp"

namespace plait::check {

class TinyModel {
 public:
  static constexpr int64_t kVocabulary = 67;

  static TinyModel deepseek_v4() {
    TinyModel model({{"model_type", "deepseek_v4"},
                     {"num_attention_heads", "2"},
                     {"head_dim", "32"},
                     {"q_lora_rank", "32"},
                     {"qk_rope_head_dim", "8"},
                     {"o_groups", "2"},
                     {"o_lora_rank", "32"},
                     {"sliding_window", "5"},
                     {"compress_ratios.0", "128"},
                     {"compress_ratios.1", "4"},
                     {"compress_rate_hca", "8"},
                     {"index_n_heads", "7"},
                     {"index_head_dim", "16"},
                     {"index_topk", "3"},
                     {"n_routed_experts", "3"},
                     {"num_hash_layers", "0"}});
    model.add_connection("hc_head_", 4, 1);
    for (const std::string layer : {"layers.0.", "layers.1."}) {
      for (const char* const part : {"attn", "ffn"}) {
        model.add_connection(layer + "hc_" + part + "_", 24, 3);
        model.add(layer + part + "_norm.weight", {kWidth}, 1);
      }
      model.add_compressed_attention(layer + "attn.", layer == "layers.1.");
      model.add_experts(layer + "ffn.");
      model.add(layer + "ffn.gate.bias", {3});
      model.add_mlp(layer + "ffn.shared_experts.");
    }
    return model;
  }

  static TinyModel qwen3_moe() {
    TinyModel model({{"model_type", "qwen3_moe"},
                     {"num_attention_heads", "4"},
                     {"head_dim", "16"},
                     {"num_key_value_heads", "2"},
                     {"num_experts", "3"},
                     {"mlp_only_layers.0", "0"},
                     {"intermediate_size", "96"},
                     {"use_sliding_window", "true"},
                     {"sliding_window", "20"}});
    for (const std::string layer : {"layers.0.", "layers.1."}) {
      for (const char* const norm : {"input_layernorm", "post_attention_layernorm"})
        model.add(layer + norm + ".weight", {kWidth}, 1);
      for (const char* const norm : {"q_norm", "k_norm"})
        model.add(layer + "self_attn." + norm + ".weight", {16}, 1);
      for (const std::string part : {"q", "k", "v", "o"})
        model.add(layer + "self_attn." += part + "_proj.weight",
                  {part == "k" || part == "v" ? 32 : 64, kWidth});
    }
    model.add_mlp("layers.0.mlp.");
    model.add_experts("layers.1.mlp.");
    return model;
  }

  [[nodiscard]] plait_model_source source() const {
    return {sizeof(plait_model_source), settings.data(), std::ssize(settings), tensors.data(),
            std::ssize(tensors)};
  }

  std::vector<plait_setting> settings;
  std::vector<plait_stored_tensor> tensors;

  TinyModel(TinyModel&&) = default;  // a copy would point into the original

 private:
  static constexpr int64_t kWidth = 64;

  explicit TinyModel(std::vector<plait_setting> own) : settings(std::move(own)) {
    settings.insert(settings.end(), {{"hidden_size", "64"},
                                     {"vocab_size", "67"},
                                     {"num_hidden_layers", "2"},
                                     {"tie_word_embeddings", "true"},
                                     {"num_experts_per_tok", "2"},
                                     {"moe_intermediate_size", "96"},
                                     {"rope_scaling.type", "yarn"},
                                     {"rope_scaling.factor", "4"},
                                     {"rope_scaling.original_max_position_embeddings", "64"}});
    add("embed_tokens.weight", {kVocabulary, kWidth});
    add("norm.weight", {kWidth}, 1);
  }

  void add(const std::string& name, const std::vector<int64_t>& shape, float mean = 0) {
    std::vector<core::BFloat16>& values =
        values_.emplace_back(shape[0] * (shape.size() > 1 ? shape[1] : 1));
    for (core::BFloat16& value : values)
      value = core::from_float<core::BFloat16>(mean +
                                               (static_cast<float>(random_() % 255) - 127) / 512);
    const plait_stored_array array = {
        PLAIT_BF16,   static_cast<int32_t>(shape.size()), {shape[0], shape.back(), 0}, nullptr, 0,
        values.data()};
    tensors.push_back({names_.emplace_back(name).c_str(), array, {}, 0, 0});
  }

  void add_connection(const std::string& name, int64_t logits, int64_t parts) {
    add(name + "fn", {logits, 4 * kWidth});
    add(name + "scale", {parts}, 0.5);
    add(name + "base", {logits});
  }

  void add_compressor(const std::string& name, int64_t rate, int64_t width) {
    const int64_t columns = rate == 4 ? 2 * width : width;
    add(name + "ape", {rate, columns});
    add(name + "norm.weight", {width}, 1);
    for (const char* const part : {"wkv.weight", "wgate.weight"})
      add(name + part, {columns, kWidth});
  }

  void add_compressed_attention(const std::string& name, bool is_sparse) {
    add(name + "attn_sink", {2});
    for (const char* const part : {"q_norm.weight", "kv_norm.weight"}) add(name + part, {32}, 1);
    for (const char* const part : {"wq_a.weight", "wkv.weight"}) add(name + part, {32, kWidth});
    for (const char* const part : {"wq_b.weight", "wo_a.weight"}) add(name + part, {64, 32});
    add(name + "wo_b.weight", {kWidth, 64});
    add_compressor(name + "compressor.", is_sparse ? 4 : 8, 32);
    if (!is_sparse) return;
    add_compressor(name + "indexer.compressor.", 4, 16);
    add(name + "indexer.weights_proj.weight", {7, kWidth});
    add(name + "indexer.wq_b.weight", {7 * 16, 32});
  }

  void add_mlp(const std::string& name) {
    for (const char* const part : {"gate_proj.weight", "up_proj.weight"})
      add(name + part, {96, kWidth});
    add(name + "down_proj.weight", {kWidth, 96});
  }

  void add_experts(const std::string& name) {
    add(name + "gate.weight", {3, kWidth});
    for (const char* const expert : {"experts.0.", "experts.1.", "experts.2."})
      add_mlp(name + expert);
  }

  std::mt19937 random_;
  std::deque<std::string> names_;
  std::deque<std::vector<core::BFloat16>> values_;
};

using LoadedModel = std::unique_ptr<plait_model, decltype(&plait_model_free)>;

inline LoadedModel load(const TinyModel& tiny, plait_model_options options) {
  const plait_model_source source = tiny.source();
  options.struct_size = sizeof options;
  plait_model* model = nullptr;
  throw_on_error(plait_model_load(&source, &options, &model, nullptr));
  return {model, plait_model_free};
}

// Scores a prompt and samples after it. Returns each token, and the bits of its log-probability.
inline std::vector<uint32_t> score_and_sample(plait_model* model, int64_t prompt_tokens = 36) {
  std::vector<int32_t> prompt(prompt_tokens);
  for (int32_t index = 0; int32_t& token : prompt)
    ++index, token = index * index % TinyModel::kVocabulary;
  plait_request request = {};
  request.struct_size = sizeof request;
  request.prompt = prompt.data();
  request.prompt_tokens = prompt_tokens;
  request.max_tokens = 6;
  request.scores_prompt = 1;
  request.sampling.temperature = 0.9;
  request.sampling.top_p = 0.9;
  struct Heard {
    int64_t number = 0;
    std::vector<uint32_t> words;
    bool has_ended = false;
  } heard;
  throw_on_error(plait_model_submit(model, &request, &heard.number));
  const auto hear = [](void* state, const plait_event* event) {
    Heard& own = *static_cast<Heard*>(state);
    if (event->request != own.number) return;
    own.has_ended = event->kind > PLAIT_NEW_TOKEN;
    own.words.push_back(own.has_ended ? event->kind : event->token);
    own.words.push_back(std::bit_cast<uint32_t>(event->logprob));
  };
  const plait_listener listener = {sizeof listener, hear, nullptr, &heard, nullptr};
  while (!heard.has_ended) throw_on_error(plait_model_step(model, &listener, nullptr));
  return heard.words;
}

}  // namespace plait::check
