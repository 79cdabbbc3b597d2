// DeepSeek-V4. It reads the config as DeepSeek publishes it, and as transformers saves it again.
#include "ops/variant.h"
#include "runtime/families/family.h"
#include "runtime/layers/compressed_attention.h"
#include "runtime/layers/experts.h"

namespace plait::runtime {
namespace {

// Each layer's attention sees a window, and beside it: nothing; entries that its indexer picks; or
// all of far fewer entries.
enum LayerKind : uint8_t { kWindowOnly, kSparse, kHeavilyCompressed };

LayerKind kind_of_layer(const Settings& settings, int64_t layer) {
  const bool has_types = !settings.within("layer_types").is_empty();
  const char* const name = has_types ? "layer_types" : "compress_ratios";
  const Settings list = settings.within(name);
  const std::string item = std::to_string(layer);
  if (list.is_empty()) return layer >= 2 && layer % 2 == 1 ? kSparse : kHeavilyCompressed;
  if (!list.has(item)) settings.refuse(name, "an item for each layer");
  return static_cast<LayerKind>(
      has_types ? list.choice(item, {"sliding_attention", "compressed_sparse_attention",
                                     "heavily_compressed_attention"})
                : list.choice(item, {"0", "4", "128"}));
}

bool is_hashed(const Settings& settings, int64_t layer) {
  const Settings types = settings.within("mlp_layer_types");
  if (types.is_empty()) return layer < settings.size("num_hash_layers", 3, 0);
  if (types.count_items() <= layer) settings.refuse("mlp_layer_types", "an item for each layer");
  return types.choice(std::to_string(layer), {"moe", "hash_moe"}) == 1;
}

// Layers that compress have a base of their own, and only they are scaled.
std::shared_ptr<const Rotary> rotary_of(const Settings& settings, bool compresses,
                                        int64_t head_width, int64_t context) {
  const Settings all = rotary_scaling_in(settings);
  const Settings own = all.within(compresses ? "compress" : "main");
  const double fraction =
      own.number("partial_rotary_factor", settings.number("partial_rotary_factor", 0, 0, 1), 0, 1);
  const int64_t width = fraction > 0
                            ? static_cast<int64_t>(fraction * static_cast<double>(head_width))
                            : settings.size("qk_rope_head_dim", head_width / 8, 0, head_width);
  if (width % 2 != 0)
    settings.refuse(fraction > 0 ? "partial_rotary_factor" : "qk_rope_head_dim",
                    "an even number of turned values");
  const double base = compresses ? settings.number("compress_rope_theta", 160000, 1.001)
                                 : settings.number("rope_theta", 10000, 1.001);
  const bool is_shared = compresses && own.is_empty();
  return std::make_shared<Rotary>(RotarySettings{
      is_shared ? all : own, own.number("rope_theta", base, 1.001), width, context, !is_shared});
}

std::array<CompressedAttentionSettings, 3> attention_of_each_kind(const Settings& settings,
                                                                  int64_t context) {
  const int64_t heads = settings.size("num_attention_heads", 64);
  const int64_t width = settings.size("head_dim", 512, 1, 4096);
  const CompressedAttentionSettings plain = {.heads = heads,
                                             .head_width = width,
                                             .window = settings.size("sliding_window", 128),
                                             .latent_width = settings.size("q_lora_rank", 1024),
                                             .groups = settings.size("o_groups", 8),
                                             .group_width = settings.size("o_lora_rank", 1024),
                                             .rotary = rotary_of(settings, false, width, context)};
  if (heads * width % plain.groups != 0)
    settings.refuse("o_groups", "a divisor of all the heads' width");
  const Settings rates = settings.within("compress_rates");
  const auto rate = [&](const char* older, const char* newer, int64_t usual) {
    return settings.size(older, rates.size(newer, usual, 1, 4096), 1, 4096);
  };
  CompressedAttentionSettings heavy = plain;
  heavy.rotary = rotary_of(settings, true, width, context);
  heavy.compressor = {rate("compress_rate_hca", "heavily_compressed_attention", 128), width, false,
                      heavy.rotary};
  CompressedAttentionSettings sparse = heavy;
  const int64_t sparse_rate = rate("compress_rate_csa", "compressed_sparse_attention", 4);
  sparse.compressor = {sparse_rate, width, true, sparse.rotary};
  const int64_t index_width = settings.size("index_head_dim", 128, 1, 4096);
  if (index_width < sparse.rotary->width())
    settings.refuse("index_head_dim", "at least the turned width");
  sparse.indexer = {.heads = settings.size("index_n_heads", 64),
                    .picks = settings.size("index_topk", 512),
                    .latent_width = plain.latent_width,
                    .keys = {sparse_rate, index_width, true, sparse.rotary}};
  return {plain, sparse, heavy};
}

ExpertSettings experts_of(const Settings& settings, int64_t layer) {
  const int64_t count =
      settings.size(settings.has("num_local_experts") ? "num_local_experts" : "n_routed_experts",
                    256, 1, PLAIT_MAX_EXPERTS);
  const bool has_table = is_hashed(settings, layer);
  const bool is_sigmoid = settings.choice("scoring_func", {"sqrtsoftplus", "sigmoid"}) == 1;
  return {.router = {.experts = count,
                     .chosen = settings.size("num_experts_per_tok", core::min(6, count), 1, count),
                     .scoring = is_sigmoid ? Scoring::kSigmoid : Scoring::kRootOfSoftplus,
                     .gain = static_cast<float>(settings.number("routed_scaling_factor", 1.5)),
                     .has_bias = !has_table,
                     .is_hashed = has_table},
          .hidden = settings.size("moe_intermediate_size", 2048),
          .has_shared_expert = true,
          .limit = static_cast<float>(settings.number("swiglu_limit", 10))};
}

Streams streams_of(const Loader& loader) {
  core::Variant variant = ops::variant_of(nullptr);
  variant.iterations = loader.settings.size("hc_sinkhorn_iters", 20, 1, PLAIT_MAX_ITERATIONS);
  variant.eps = variant.pre_eps = ops::epsilon_of("hc_eps", loader.settings.number("hc_eps", 1e-6));
  variant.rms_eps = loader.norm_eps;
  return {loader.settings.size("hc_mult", 4, 1, PLAIT_MAX_STREAMS), variant};
}

Architecture load_deepseek_v4(const Loader& loader) {
  const Settings& settings = loader.settings;
  settings.choice("hidden_act", {"silu", "swish"});
  settings.choice("norm_topk_prob", {"true"});
  for (const char* const name : {"attention_bias", "mlp_bias"}) settings.choice(name, {"false"});
  for (const char* const name : {"n_shared_experts", "num_key_value_heads"})
    settings.choice(name, {"1"});
  loader.cache.page_tokens = 128;

  Architecture model = {
      streams_of(loader), {}, {}, settings.size("max_position_embeddings", 1 << 20, 1, INT32_MAX)};
  const auto attention = attention_of_each_kind(settings, model.context);
  const int64_t layers = settings.size("num_hidden_layers", 43, 1, kMostLayers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = "layers." + std::to_string(layer);
    const auto add = [&](const char* connection, const char* norm,
                         std::unique_ptr<Sublayer> sublayer) {
      model.blocks.push_back({load_connection(loader, model.streams, name + connection,
                                              loader.norm(name + norm, loader.width)),
                              std::move(sublayer)});
    };
    add(".hc_attn_", ".attn_norm",
        std::make_unique<CompressedAttention>(loader, name + ".attn",
                                              attention[kind_of_layer(settings, layer)]));
    add(".hc_ffn_", ".ffn_norm",
        std::make_unique<Experts>(loader, name + ".ffn", experts_of(settings, layer)));
  }
  model.last =
      load_connection(loader, model.streams, "hc_head_", loader.norm("norm", loader.width), true);
  return model;
}

// transformers saves its own names, DeepSeek's, or a mixture. These lead from any of those to the
// names above, one after another.
constexpr auto kDeepSeekNames = std::to_array<Renaming>({
    {".embed.", ".embed_tokens."},
    {".head.", ".lm_head."},
    {".hc_head.hc_", ".hc_head_"},
    {".attn_hc.", ".hc_attn_"},
    {".ffn_hc.", ".hc_ffn_"},
    {".input_layernorm.", ".attn_norm."},
    {".post_attention_layernorm.", ".ffn_norm."},
    {".self_attn.", ".attn."},
    {".mlp.", ".ffn."},
    {".sinks", ".attn_sink"},
    {".q_a_proj.", ".wq_a."},
    {".q_a_norm.", ".q_norm."},
    {".q_b_proj.", ".wq_b."},
    {".kv_proj.", ".wkv."},
    {".o_a_proj.", ".wo_a."},
    {".o_b_proj.", ".wo_b."},
    {".compressor.indexer.scorer.", ".indexer."},
    {".compressor.indexer.wq_b.", ".indexer.wq_b."},
    {".compressor.indexer.", ".indexer.compressor."},
    {".compressor.gate_proj.", ".compressor.wgate."},
    {".position_bias", ".ape"},
    {".attn.norm.", ".attn.kv_norm."},
    {".compressor.norm.", ".compressor.kv_norm."},
    {".e_score_correction_bias", ".bias"},
    {".w1.", ".gate_proj."},
    {".w2.", ".down_proj."},
    {".w3.", ".up_proj."},
});

}  // namespace

const Family kDeepSeekV4 = {kDeepSeekNames, 1e-6, load_deepseek_v4};

}  // namespace plait::runtime
