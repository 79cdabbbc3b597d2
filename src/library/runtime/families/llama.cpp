// Llama, and the families that differ from it in a few traits. The defaults are transformers'.
#include "runtime/families/family.h"
#include "runtime/layers/attention.h"
#include "runtime/layers/experts.h"

namespace plait::runtime {
namespace {

struct Traits {
  int64_t context = 32768;
  double rotary_base = 10000;
  std::optional<int64_t> kv_heads{}, head_width{};
  bool has_input_biases = false, has_output_bias = false, has_mlp_biases = false;
  bool normalises_heads = false;
  std::optional<int64_t> window{};
  int64_t first_windowed_layer = 0;
  std::optional<ExpertSettings> experts{};
  std::function<bool(int64_t layer)> has_experts = [](int64_t /*layer*/) { return true; };
};

// A setting that is absent has the family's default, and one that is null has none.
std::optional<int64_t> optional_size(const Settings& settings, const char* name,
                                     std::optional<int64_t> usual) {
  if (settings.is_null(name)) return {};
  return settings.has(name) ? settings.size(name) : usual;
}

AttentionSettings attention_settings(const Loader& loader, const Traits& traits, int64_t context) {
  const Settings& settings = loader.settings;
  const int64_t heads = settings.size("num_attention_heads");
  const int64_t kv_heads =
      optional_size(settings, "num_key_value_heads", traits.kv_heads).value_or(heads);
  const int64_t width =
      settings.size("head_dim", traits.head_width.value_or(loader.width / heads), 2, 4096);
  if (heads % kv_heads != 0)
    settings.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  if (width % 2 != 0 || width == 0) settings.refuse("head_dim", "an even number");
  const Settings scaling = rotary_scaling_in(settings);
  for (const Settings& place : {settings, scaling}) {
    if (place.number("partial_rotary_factor", 1) != 1) place.lack("partial_rotary_factor", "1");
  }
  const double base = (scaling.has("rope_theta") ? scaling : settings)
                          .number("rope_theta", traits.rotary_base, 1.001);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_width = width,
          .rotary = std::make_shared<Rotary>(RotarySettings{
              scaling, base, width, settings.size("original_max_position_embeddings", context)}),
          .has_input_biases = traits.has_input_biases,
          .has_output_bias = traits.has_output_bias,
          .normalises_heads = traits.normalises_heads};
}

bool is_windowed(const Settings& settings, const Traits& traits, int64_t layer) {
  const Settings types = settings.within("layer_types");
  if (types.is_empty()) return layer >= traits.first_windowed_layer;
  if (types.count_items() <= layer) settings.refuse("layer_types", "an item for each layer");
  return types.choice(std::to_string(layer), {"full_attention", "sliding_attention"}) == 1;
}

Architecture load_llama_like(const Loader& loader, const Traits& traits) {
  const Settings& settings = loader.settings;
  settings.choice("hidden_act", {"silu", "swish"});
  Architecture model = {added_streams(settings),
                        {},
                        {},
                        settings.size("max_position_embeddings", traits.context, 1, INT32_MAX)};
  AttentionSettings attention = attention_settings(loader, traits, model.context);
  model.context = std::max(model.context, attention.rotary->context());

  const int64_t layers = settings.size("num_hidden_layers", {}, 1, kMostLayers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = "layers." + std::to_string(layer);
    const auto add = [&](const char* connection, const char* norm,
                         std::unique_ptr<Sublayer> sublayer) {
      model.blocks.push_back({load_connection(loader, model.streams, name + connection,
                                              loader.norm(name + norm, loader.width)),
                              std::move(sublayer)});
    };
    attention.window = traits.window && is_windowed(settings, traits, layer) ? *traits.window
                                                                             : PLAIT_MAX_POSITIONS;
    add(".attn_connection.", ".input_layernorm",
        std::make_unique<Attention>(loader, name + ".self_attn", attention));
    std::unique_ptr<Sublayer> feed_forward;
    if (traits.experts && traits.has_experts(layer)) {
      feed_forward = std::make_unique<Experts>(loader, name + ".mlp", *traits.experts);
    } else {
      feed_forward = std::make_unique<Mlp>(
          loader, name + ".mlp", settings.size("intermediate_size"), traits.has_mlp_biases);
    }
    add(".mlp_connection.", ".post_attention_layernorm", std::move(feed_forward));
  }
  model.last = {loader.norm("norm", loader.width)};
  return model;
}

RouterSettings router_settings(const Settings& settings, int64_t usually_chosen) {
  const int64_t experts = settings.size(
      settings.has("num_experts") ? "num_experts" : "num_local_experts", {}, 1, PLAIT_MAX_EXPERTS);
  return {experts,
          settings.size("num_experts_per_tok", core::min(usually_chosen, experts), 1, experts)};
}

Architecture load_llama(const Loader& loader) {
  const bool has_biases = loader.settings.flag("attention_bias");
  return load_llama_like(loader, {.context = 2048,
                                  .has_input_biases = has_biases,
                                  .has_output_bias = has_biases,
                                  .has_mlp_biases = loader.settings.flag("mlp_bias")});
}

Architecture load_mistral(const Loader& loader) {
  return load_llama_like(loader,
                         {.context = 131072,
                          .kv_heads = 8,
                          .window = optional_size(loader.settings, "sliding_window", 4096)});
}

Architecture load_mixtral(const Loader& loader) {
  const Settings& settings = loader.settings;
  return load_llama_like(loader, {.context = 131072,
                                  .rotary_base = 1e6,
                                  .kv_heads = 8,
                                  .window = optional_size(settings, "sliding_window", {}),
                                  .experts = ExpertSettings{router_settings(settings, 2),
                                                            settings.size("intermediate_size")}});
}

Traits qwen_traits(const Settings& settings) {
  Traits traits = {.kv_heads = 32,
                   .first_windowed_layer = settings.size("max_window_layers", 28, 0)};
  if (settings.flag("use_sliding_window"))
    traits.window = optional_size(settings, "sliding_window", 4096);
  return traits;
}

Architecture load_qwen2(const Loader& loader) {
  Traits traits = qwen_traits(loader.settings);
  traits.has_input_biases = true;
  return load_llama_like(loader, traits);
}

Traits qwen3_traits(const Settings& settings) {
  Traits traits = qwen_traits(settings);
  traits.has_input_biases = traits.has_output_bias = settings.flag("attention_bias");
  traits.normalises_heads = true;
  return traits;
}

Architecture load_qwen3(const Loader& loader) {
  Traits traits = qwen3_traits(loader.settings);
  traits.head_width = 128;
  return load_llama_like(loader, traits);
}

Architecture load_qwen3_moe(const Loader& loader) {
  const Settings& settings = loader.settings;
  Traits traits = qwen3_traits(settings);
  traits.kv_heads = 4;
  traits.first_windowed_layer = 0;
  traits.experts = {router_settings(settings, 8), settings.size("moe_intermediate_size")};
  traits.experts->router.normalises = settings.flag("norm_topk_prob");
  traits.has_experts = [&](int64_t layer) {
    const Settings dense = settings.within("mlp_only_layers");
    for (int64_t item = core::min(dense.count_items(), kMostLayers); item-- > 0;) {
      if (dense.size(std::to_string(item), {}, 0) == layer) return false;
    }
    return (layer + 1) % settings.size("decoder_sparse_step", 1) == 0;
  };
  return load_llama_like(loader, traits);
}

constexpr std::array<Renaming, 4> kMixtralNames = {{{".block_sparse_moe.", ".mlp."},
                                                    {".w1.", ".gate_proj."},
                                                    {".w2.", ".down_proj."},
                                                    {".w3.", ".up_proj."}}};

}  // namespace

const Family kLlama = {{}, 1e-6, load_llama};
const Family kMistral = {{}, 1e-6, load_mistral};
const Family kMixtral = {kMixtralNames, 1e-5, load_mixtral};
const Family kQwen2 = {{}, 1e-6, load_qwen2};
const Family kQwen3 = {{}, 1e-6, load_qwen3};
const Family kQwen3Moe = {{}, 1e-6, load_qwen3_moe};

}  // namespace plait::runtime
