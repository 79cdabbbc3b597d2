"""Writes a DeepSeek-V4 with random weights in the published format, with FP8 and MXFP4."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from plait._checkpoint.safetensors import Array, numpy_type

# DeepSeek-V4-Flash's widths, with a layer of each kind that compresses, and few experts and words.
SMALL_V4: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "expert_dtype": "fp4",
    "num_hidden_layers": 2,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "vocab_size": 6016,
    "hidden_size": 4096,
    "max_position_embeddings": 1 << 20,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
# With next to no weights, so that what a layer costs beside its products shows.
NARROW: dict[str, Any] = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "moe_intermediate_size": 64,
}

# A name, a type of safetensors, and a shape.
Entry = tuple[str, str, tuple[int, ...]]


def config_with(block: tuple[int, int] = (128, 128), **changes: Any) -> dict[str, Any]:
    config = SMALL_V4 | changes
    formats = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    return {
        "compress_ratios": [(128, 4)[layer % 2] for layer in range(config["num_hidden_layers"])],
        "qk_rope_head_dim": config["head_dim"] // 8,
        "quantization_config": formats
        | {"activation_scheme": "dynamic", "weight_block_size": block},
    } | config


def _connection(name: str, logits: int, parts: int, config: dict[str, Any]) -> Iterator[Entry]:
    yield f"{name}_fn", "F32", (logits, config["hc_mult"] * config["hidden_size"])
    yield f"{name}_scale", "F32", (parts,)
    yield f"{name}_base", "F32", (logits,)


def _quantised(
    name: str, rows: int, columns: int, block: tuple[int, int] | None
) -> Iterator[Entry]:
    """FP8 in blocks, or else MXFP4."""
    height, width = block or (1, 32)
    yield (
        f"{name}.weight",
        *(("F8_E4M3", (rows, columns)) if block else ("I8", (rows, columns // 2))),
    )
    yield f"{name}.scale", "F8_E8M0", (-(-rows // height), -(-columns // width))


def _compressor(name: str, rate: int, entry: int, width: int) -> Iterator[Entry]:
    columns = 2 * entry if rate == 4 else entry
    yield f"{name}.ape", "F32", (rate, columns)
    yield f"{name}.norm.weight", "BF16", (entry,)
    yield from ((f"{name}.{part}.weight", "BF16", (columns, width)) for part in ("wkv", "wgate"))


def _attention(name: str, rate: int, config: dict[str, Any]) -> Iterator[Entry]:
    block, width = config["quantization_config"]["weight_block_size"], config["hidden_size"]
    heads, head, latent = (
        config[key] for key in ("num_attention_heads", "head_dim", "q_lora_rank")
    )
    narrowed = config["o_groups"] * config["o_lora_rank"]
    yield f"{name}.attn_sink", "F32", (heads,)
    yield f"{name}.q_norm.weight", "BF16", (latent,)
    yield f"{name}.kv_norm.weight", "BF16", (head,)
    yield from _quantised(f"{name}.wq_a", latent, width, block)
    yield from _quantised(f"{name}.wq_b", heads * head, latent, block)
    yield from _quantised(f"{name}.wkv", head, width, block)
    yield from _quantised(f"{name}.wo_a", narrowed, heads * head // config["o_groups"], block)
    yield from _quantised(f"{name}.wo_b", width, narrowed, block)
    if rate:
        yield from _compressor(f"{name}.compressor", rate, head, width)
    if rate == 4:
        heads, head = config["index_n_heads"], config["index_head_dim"]
        yield from _compressor(f"{name}.indexer.compressor", rate, head, width)
        yield f"{name}.indexer.weights_proj.weight", "BF16", (heads, width)
        yield from _quantised(f"{name}.indexer.wq_b", heads * head, latent, block)


def _experts(name: str, is_hashed: bool, config: dict[str, Any]) -> Iterator[Entry]:
    count, hidden, width = (
        config[key] for key in ("n_routed_experts", "moe_intermediate_size", "hidden_size")
    )
    yield f"{name}.gate.weight", "BF16", (count, width)
    if is_hashed:
        yield f"{name}.gate.tid2eid", "I64", (config["vocab_size"], config["num_experts_per_tok"])
    else:
        yield f"{name}.gate.bias", "F32", (count,)
    blocks = {f"experts.{expert}": None for expert in range(count)}
    blocks["shared_experts"] = config["quantization_config"]["weight_block_size"]
    for expert, block in blocks.items():
        for part, shape in {
            "w1": (hidden, width),
            "w2": (width, hidden),
            "w3": (hidden, width),
        }.items():
            yield from _quantised(f"{name}.{expert}.{part}", *shape, block)


def _entries(config: dict[str, Any]) -> Iterator[Entry]:
    width, streams = config["hidden_size"], config["hc_mult"]
    yield from (
        (f"{end}.weight", "BF16", (config["vocab_size"], width)) for end in ("embed", "head")
    )
    yield "norm.weight", "BF16", (width,)
    yield from _connection("hc_head", streams, 1, config)
    for layer, rate in enumerate(config["compress_ratios"]):
        for part in ("attn", "ffn"):
            yield f"layers.{layer}.{part}_norm.weight", "BF16", (width,)
            yield from _connection(f"layers.{layer}.hc_{part}", streams * (streams + 2), 3, config)
        yield from _attention(f"layers.{layer}.attn", rate, config)
        yield from _experts(f"layers.{layer}.ffn", layer < config["num_hash_layers"], config)


def start_files(folder: Path, config: dict[str, Any]) -> tuple[BinaryIO, list[Array]]:
    """Writes the config and the header. Returns the open file, and the arrays to follow."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    path, end = folder / "model.safetensors", 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    arrays = [Array(path, *entry, 0) for entry in _entries(config)]
    arrays.sort(key=lambda array: -numpy_type(array.dtype).itemsize)  # which keeps each aligned
    for array in arrays:
        offsets = [end, end := end + array.nbytes]
        header[array.key] = {"dtype": array.type, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file = path.open("wb")
    file.write(len(text).to_bytes(8, "little") + text)
    return file, arrays


def _random_values(
    array: Array, config: dict[str, Any], random: np.random.Generator
) -> NDArray[Any]:
    """Quantised weights are about 0.01."""
    if array.type == "I64":
        ranked = random.random((array.shape[0], config["n_routed_experts"])).argsort()
        return ranked[:, : array.shape[1]]
    if array.type == "F8_E8M0":
        exponent = -8 if ".experts." in array.key else -13
        return random.integers(126 + exponent, 129 + exponent, array.shape, np.uint8)
    if array.type in ("I8", "F8_E4M3"):
        codes = np.frombuffer(random.bytes(math.prod(array.shape)), np.uint8)
        # These bits keep FP8 from 2 to 224, and so away from its NaN and its subnormal values.
        return codes if array.type == "I8" else codes & 0b1011_0110 | 0b0100_0000
    values = config["initializer_range"] * random.standard_normal(array.shape, np.float32)
    is_gain = array.key.endswith(("norm.weight", "_scale"))
    return np.asarray(values + is_gain).astype(numpy_type(array.dtype))


def write(folder: Path, block: tuple[int, int] = (128, 128), **changes: Any) -> None:
    config, random = config_with(block, **changes), np.random.default_rng(0)
    file, arrays = start_files(folder, config)
    with file:
        for array in arrays:
            file.write(_random_values(array, config, random).tobytes())
