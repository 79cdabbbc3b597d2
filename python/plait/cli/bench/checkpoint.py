"""Writes a DeepSeek-V4 with random weights in the published format, with FP8 and MXFP4."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

# DeepSeek-V4-Flash's widths, with one layer of each kind and few experts and words.
SMALL_V4: dict[str, Any] = {
    "num_hidden_layers": 2,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
    "n_routed_experts": 16,
    "vocab_size": 6016,
}

_AS_FP8 = re.compile(r"(\.w[qo]_[ab]|attn\.wkv|shared_experts\.w\d)\.weight$")
_AS_MXFP4 = re.compile(r"\.experts\.\d+\.w\d\.weight$")
_PUBLISHED_NAMES = {r"^model\.": "", r"^embed_tokens\.": "embed.", r"^hc_head\.hc_": "hc_head_"}


def random_quantised(
    rows: int, columns: int, bits: int, block: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Codes and e8m0 scales, whose values are about 0.01."""
    if bits == 8:
        codes, exponent = (
            (80 * torch.randn(rows, columns)).clamp_(-448, 448).to(torch.float8_e4m3fn),
            -13,
        )
    else:
        codes, exponent = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8), -8
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    exponents = torch.randint(126 + exponent, 129 + exponent, grid, dtype=torch.uint8)
    return codes, exponents.view(torch.float8_e8m0fnu)


def write(folder: Path, block: tuple[int, int] = (128, 128), **settings: Any) -> None:
    config = transformers.DeepseekV4Config(**SMALL_V4 | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    stored = {}
    for name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        for theirs, published in _PUBLISHED_NAMES.items():
            name = re.sub(theirs, published, name)
        bits = 4 if _AS_MXFP4.search(name) else 8 if _AS_FP8.search(name) else 16
        if bits < 16:
            scales = f"{name.removesuffix('weight')}scale"
            stored[name], stored[scales] = random_quantised(
                len(tensor), tensor.shape[1], bits, block if bits == 8 else (1, 32)
            )
        elif name.endswith("tid2eid"):
            ranked = torch.rand(len(tensor), config.n_routed_experts).argsort()
            stored[name] = ranked[:, : tensor.shape[1]].contiguous()
        else:
            stored[name] = tensor.clone(memory_format=torch.contiguous_format)
    config.expert_dtype = "fp4"
    config.quantization_config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
    }
    config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
