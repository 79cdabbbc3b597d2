"""Edits checkpoints' folders, and writes their weights in each quantisation format."""

import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from quantised import make_weight
from safetensors.torch import load_file, save_file

E8M0 = torch.float8_e8m0fnu
ALL = 1 << 20  # as a block's length
PROJECTIONS = r"layers.*(_proj|\.w\d)\.weight$"


def read(folder, name="model.safetensors"):
    return {key: each.clone() for key, each in load_file(folder / name).items()}


def edit(folder, change, name="model.safetensors"):
    stored = read(folder, name)
    change(stored)
    save_file(stored, folder / name, metadata={"format": "pt"})


def configure(folder, **changes):
    """A value of `...` removes its setting."""
    path = folder / "config.json"
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: each for name, each in settings.items() if each is not ...}))


class Format(NamedTuple):
    settings: dict | None
    block: tuple[int, int]
    scale_dtype: torch.dtype = torch.float32
    scales: str = ".weight_scale"
    reshape: Callable = lambda scales: scales
    kind: str = "fp8"
    codes: str = ".weight"
    beside: tuple[str, ...] = ()  # scales of activations and of the KV cache


def compressed(layout="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"} | weights}
    settings = {"format": layout, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return settings | {"quant_method": "compressed-tensors", "transform_config": {}}


def fp8(*block, **settings):
    return {"quant_method": "fp8", "weight_block_size": list(block) or None} | settings


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


_INV, _BF16, _U8 = ".weight_scale_inv", torch.bfloat16, torch.uint8
FORMATS = {
    "bf16 blocks": Format(fp8(32, 32), (32, 32), _BF16, _INV),
    "fp16 blocks, ragged": Format(fp8(128, 128), (128, 128), torch.float16, _INV),
    "fp64 blocks of 96": Format(fp8(96, 96), (96, 96), torch.float64, _INV),
    "DeepSeek's": Format(fp8(64, 64, scale_fmt="ue8m0"), (64, 64), E8M0, ".scale"),
    "DeepSeek's MXFP4": Format(fp8(128, 128), (1, 32), E8M0, ".scale", kind="fp4"),
    "Mistral's": Format(
        fp8(), (ALL, ALL), _BF16, ".qscale_weight", torch.squeeze, beside=(".qscale_act",)
    ),
    "AutoFP8": Format(
        {"quant_method": "fp8", "activation_scheme": "static"},
        (ALL, ALL),
        reshape=torch.squeeze,
        beside=(".input_scale", ".output_scale", ".kv_scale"),
    ),
    "transformers' MXFP8": Format({"quant_method": "mxfp8"}, (1, 32), _U8, _INV),
    "FBGEMM's": Format({"quant_method": "fbgemm_fp8"}, (1, ALL)),
    "compressed tensor": Format(compressed(strategy="tensor"), (ALL, ALL), reshape=torch.flatten),
    "compressed channel": Format(
        compressed(strategy="channel"), (1, ALL), _BF16, beside=(".k_scale", ".input_zero_point")
    ),
    "compressed block": Format(compressed(strategy="block", block_structure=[32, 64]), (32, 64)),
    "compressed MXFP4": Format(
        compressed("mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32),
        (1, 32),
        _U8,
        kind="fp4",
        codes=".weight_packed",
    ),
    "ModelOpt, unnamed": Format({"quant_algo": "FP8"}, (ALL, ALL), reshape=torch.squeeze),
    "ModelOpt channel": Format(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, ALL), reshape=torch.flatten
    ),
    "ModelOpt block": Format(
        modelopt("FP8_PB_WO"), (128, 128), reshape=lambda scales: scales[:, None, :, None]
    ),
    "ModelOpt MXFP8": Format(
        {"quant_method": "modelopt", "quantization": {"quant_algo": "MXFP8"}}, (1, 32), _U8
    ),
}


def quantise(wide, narrow, form, pattern=PROJECTIONS):
    """Copies the folder `wide` in a format, with new weights, and gives `wide` their values."""
    shutil.copytree(wide, narrow)
    values, stored = read(wide), read(wide)
    for name in [name for name in values if re.search(pattern, name)]:
        is_wide = form.scale_dtype.itemsize > 1
        shape, stem = stored.pop(name).shape, name.removesuffix(".weight")
        weight = make_weight(form.kind, shape, form.block, torch.float32 if is_wide else E8M0)
        scales = (weight.scales.to if is_wide else weight.scales.view)(form.scale_dtype)
        values[name] = (
            weight._replace(scales=scales.float() if is_wide else scales).values().float()
        )
        keys = [
            each if stem != name else each.removeprefix(".weight")
            for each in (form.codes, form.scales)
        ]
        stored[stem + keys[0]], stored[stem + keys[1]] = weight.codes, form.reshape(scales)
        stored |= {stem + each: torch.tensor(0.5) for each in form.beside}
    assert stored.keys() != values.keys()
    for folder, tensors in ((wide, values), (narrow, stored)):
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    configure(narrow, quantization_config=form.settings)
