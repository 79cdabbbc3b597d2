"""transformers' own mHC models, tiny, with random weights and unusual mHC settings."""

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

LAYERS = 4  # GLM-5 has its other kind of attention in every fourth
FAMILIES = ["deepseek_v4", "glm5", "hy4"]
SPARSE = ["HYV4", "GlmMoeDsa", "DeepseekV32", "MiniMaxM3VLText"]

_COMMON = {
    "vocab_size": 96,
    "num_attention_heads": 2,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "q_lora_rank": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Far from the defaults, so that a setting that `patch` failed to read would show.
    "hc_eps": 1e-2,
    "rms_norm_eps": 1e-2,
}
_LATENT = {
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}


def _build(family, layers, width, settings):
    common = {**_COMMON, "hidden_size": width, "num_hidden_layers": layers, **settings}
    if family == "deepseek_v4":
        config = transformers.DeepseekV4Config(
            **common,
            head_dim=32,
            o_groups=2,
            o_lora_rank=16,
            hc_sinkhorn_iters=3,
            mlp_layer_types=["hash_moe"] + ["moe"] * (layers - 1),
        )
        return transformers.DeepseekV4ForCausalLM(config)
    if family == "hy4":
        config = transformers.HYV4Config(**common, **_LATENT, qk_rope_head_dim=8, hc_magnitude=1.5)
        return transformers.HYV4ForCausalLM(config)
    text = {
        **common,
        **_LATENT,
        "linear_head_dim": 16,
        "linear_num_heads": 2,
        "hc_sinkhorn_iters": 3,
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "num_heads": 2,
        "intermediate_size": 16,
        "out_hidden_size": width,
        "projection_intermediate_size": 16,
    }
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(config)


def tiny_llama(name, layers=2, **settings):
    """Or another family that is like it, by the start of its classes' names."""
    sizes = {"hidden_size": 64, "intermediate_size": 88, "head_dim": 16, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": layers}
    sizes |= (
        {"sliding_window": 16} if name == "Mistral" else {"num_experts": 4} if "Moe" in name else {}
    )
    config = getattr(transformers, f"{name}Config")(**_COMMON | sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tiny_sparse(name):
    """A model of `SPARSE`, in which each token attends to 16 others."""
    sizes = _COMMON | {"hidden_size": 64, "num_hidden_layers": 2, "index_topk": 16}
    if name == "MiniMaxM3VLText":
        sizes |= {"num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16, "index_head_dim": 32}
        sizes |= {f"{kind}intermediate_size": 32 for kind in ("", "dense_", "shared_")}
        sizes |= {"index_block_size": 4, "index_topk_blocks": 4, "num_local_experts": 4}
        sizes |= {"layer_types": ["minimax_m3_sparse"] * 2}
    else:  # With few heads, many of the indexer's scores would tie at zero.
        sizes |= _LATENT | {"qk_rope_head_dim": 8, "n_group": 1, "topk_group": 1}
        sizes |= {"index_n_heads": 16, "first_k_dense_replace": 1}
    config = getattr(transformers, f"{name}Config")(**sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def word_tokenizer():
    """For the tiny models: the words "w0" to "w95", of which the first three are special."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def download(name):
    """The folder of a real model."""
    try:
        files = ["*.json", "model.safetensors", "*.txt"]
        return huggingface_hub.snapshot_download(name, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


def decode(model, ids, prompt):
    """The logits of a prompt, and of each later token alone."""
    results = [model(ids[:, :prompt], use_cache=True)]
    name = "cache" if "cache" in results[0] else "past_key_values"
    for token in ids[:, prompt:].split(1, 1):
        results.append(model(token, use_cache=True, **{name: results[-1][name]}))
    return torch.cat([each.logits for each in results], 1)


def tiny_model(family, layers=LAYERS, width=48, **settings):
    model = _build(family, layers, width, settings).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("scale", "layernorm.weight")):
                parameter.uniform_(0.5, 1.5)
            elif name.endswith("base"):
                parameter.normal_()
            elif name.endswith("fn"):
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    return model


def text_model_of(model):
    return getattr(model.model, "language_model", model.model)


def layers_of(model):
    return text_model_of(model).layers


def token_ids():
    return torch.randint(3, 96, (2, 9), generator=torch.Generator().manual_seed(1))
