"""A small model of each of the runtime's families, saved by transformers.

Every window, rate and top-k is short, and every size is awkward, so that 150 tokens pass them all.
"""

import numpy as np
import plait.torch
import torch
import transformers

VOCABULARY = 211

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "intermediate_size": 300,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_V4 = {
    "num_hidden_layers": 3,
    "layer_types": [
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "num_attention_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 40,
    "o_groups": 2,
    "o_lora_rank": 80,
    "sliding_window": 9,
    "index_n_heads": 32,  # with few, many scores would tie at zero
    "index_head_dim": 16,
    "index_topk": 5,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 288,
    "swiglu_limit": 1.5,
    "hc_eps": 1e-3,
    "hc_sinkhorn_iters": 4,
    "rope_parameters": _YARN,
}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 11}

# For each case, the start of the config's name, and its settings.
CASES = {
    "deepseek_v4": ("DeepseekV4", _V4),
    "deepseek_v4, odd rates": (
        "DeepseekV4",
        _V4
        | {"compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 50}}
        | {
            "hc_mult": 3,
            "scoring_func": "sigmoid",
            "rope_parameters": None,
            "tie_word_embeddings": True,
        },
    ),
    "llama": ("Llama", _DENSE | {"tie_word_embeddings": True}),
    "llama, biases": (
        "Llama",
        _DENSE
        | {"attention_bias": True, "mlp_bias": True}
        | {
            "rope_parameters": _LLAMA3
            | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
        },
    ),
    "llama, dynamic": (
        "Llama",
        _DENSE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "mistral": (
        "Mistral",
        _DENSE | {"sliding_window": 40, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "qwen2": ("Qwen2", _DENSE | _WINDOWED | {"max_window_layers": 1, "rope_parameters": _YARN}),
    "qwen3": (
        "Qwen3",
        _DENSE
        | {
            "attention_bias": True,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
        },
    ),
    "qwen3_moe": (
        "Qwen3Moe",
        _DENSE
        | _WINDOWED
        | {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 6,
            "num_experts_per_tok": 3,
        }
        | {"moe_intermediate_size": 72},
    ),
    "mixtral": ("Mixtral", _DENSE | {"num_local_experts": 4, "sliding_window": 33}),
}
# And the variant of the streams that are added to it.
STREAMED = {
    "llama, streams": ("llama", "deepseek_v4"),
    "mixtral, streams": ("mixtral", "hy4"),
    "qwen2, streams": ("qwen2", "xing4"),
}
ALL = [*CASES, *STREAMED]
# One of each kind of layer and of cache.
DISTINCT = [
    "deepseek_v4",
    "deepseek_v4, odd rates",
    "llama, biases",
    "mistral",
    "qwen3_moe",
    "qwen2, streams",
]


def build(case, **changes):
    """No weight is left as zeros or ones, at which a mistake would not show."""
    torch.manual_seed(ALL.index(case))
    plain, variant = STREAMED.get(case, (case, None))
    name, settings = CASES[plain]
    settings = {
        key: dict(each) if isinstance(each, dict) else each
        for key, each in (_COMMON | settings | changes).items()
    }
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{name}Config")(**settings),
        attn_implementation="eager",
        experts_implementation="eager",
    ).eval()
    if variant:
        plait.torch.add_streams(model, 3, variant=variant)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.random_(model.config.n_routed_experts)
            elif name.endswith(("norm.weight", "scale")):
                tensor.uniform_(0.5, 1.5)
            else:
                tensor.normal_(
                    std=tensor.shape[-1] ** -0.5 if tensor.dim() > 1 and "bias" not in name else 0.3
                )
    return model


def tokens(count, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


@torch.no_grad()
def logits_of(model, prompt):
    return model(torch.tensor([prompt])).logits[0].double().numpy()
