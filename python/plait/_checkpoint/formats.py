"""The quantisation formats: what each calls its tensors, and which settings Plait can honour.

In all of them a weight is stored as codes, of FP8 (e4m3) or of FP4 (e2m1, two to a byte, the low
four bits first), with one scale for each block of codes. A value is its code times its scale, even
where the scale's name ends in `_inv`.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

Block = tuple[int, int]  # the rows and the columns that one scale covers
RUN = 32  # the kernels take one scale for each run of this many columns, or for several runs
MX_BLOCK = (1, RUN)
WHOLE = 1 << 48  # as a block's length, all the rows or all the columns


class Format(NamedTuple):
    """How the keys of a weight's codes and scales end, and how the weight's own name does."""

    name: str
    method: str  # the config's quant_method
    codes: str
    scales: str
    weight: str
    is_transposed: bool = False  # the model's parameter has its inputs before its outputs


# An ending of "" also fits a stack of experts, such as `gate_up_proj`, which has no `.weight`.
FORMATS = (
    Format("transformers' and DeepSeek-V3's FP8", "fp8", "", "_scale_inv", ""),
    Format("DeepSeek-V4's FP8 and MXFP4", "fp8", ".weight", ".scale", ".weight"),
    Format("Mistral's FP8", "fp8", ".weight", ".qscale_weight", ".weight"),
    Format("AutoFP8", "fp8", "", "_scale", ""),
    Format("transformers' MXFP8", "mxfp8", "", "_scale_inv", ""),
    Format("FBGEMM's FP8", "fbgemm_fp8", "", "_scale", ""),
    Format("ModelOpt's FP8, MXFP8 and MXFP4", "modelopt", "", "_scale", ""),
    Format("compressed-tensors' FP8 and MXFP8", "compressed-tensors", "", "_scale", ""),
    Format("compressed-tensors' MXFP4", "compressed-tensors", "_packed", "_scale", ""),
    Format("gpt-oss's MXFP4", "mxfp4", "_blocks", "_scales", "", is_transposed=True),
)

# Plait quantises neither activations nor the KV cache, so it has no use for these.
PASSED_OVER = re.compile(
    r"[._](input|output|activation|act)_(scale|scale_ub|global_scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$|\.qscale_act$|\.weight_shape$"
)
# After a weight's name, these endings are those of tensors that change what its codes mean.
REFUSED = {
    "_zero_point": "zero points",
    "_g_idx": "columns in another order",
    "_scale_2": "a second level of scales",
    "_global_scale": "a second level of scales",
}

_ALGORITHMS = {
    "FP8": (WHOLE, WHOLE),
    "FP8_PER_CHANNEL_PER_TOKEN": (1, WHOLE),
    "FP8_PB_WO": (128, 128),
    "FP8_BLOCK_SCALES": (128, 128),
    **dict.fromkeys(("MXFP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MX_BLOCK),
    "MIXED_PRECISION": None,  # `quantized_layers` then has an algorithm for each layer
}
_LAYOUTS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mxfp4-pack-quantized")
# The values that a setting may have, besides null, at any depth of a quantization_config.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "fmt": ("e4m3", "e4m3fn", "float8_e4m3fn"),
    "scale_fmt": ("float", "ue8m0", "e8m0"),
    "expert_dtype": ("fp8", "fp4", "mxfp4"),
    "quant_algo": tuple(_ALGORITHMS),
    "format": (*_LAYOUTS, "mixed-precision", "dense"),
    "transform_config": ({},),
    "pre_quant_scale": (False,),
    "has_zero_point": (False,),
}
# And those in the description of a group's weights.
_ALLOWED_OF_WEIGHTS: dict[str, tuple[Any, ...]] = {
    "type": ("float",),
    "num_bits": (8, 4),
    "symmetric": (True,),
    "strategy": ("tensor", "channel", "block", "group"),
    "actorder": (False, "weight", "static"),  # these two leave the columns in their order
}


class Quantisation(NamedTuple):
    method: str | None = None
    blocks: tuple[Block, ...] = ()  # those that the settings name
    settings: dict[str, Any] | None = None


def _object(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{where} is {value!r:.200}; expected a JSON object")
    return value or {}


def _require(where: str, settings: dict[str, Any], allowed: dict[str, tuple[Any, ...]]) -> None:
    for name, values in allowed.items():
        if settings.get(name) not in (None, *values):
            raise ValueError(
                f"{where}.{name} is {settings[name]!r:.200}, which Plait cannot read; expected "
                + " or ".join(map(repr, values))
            )


def _block(where: str, given: Any) -> Block:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in given) or given[1] % RUN:
        raise ValueError(
            f"{where} is {given!r:.200}; expected a block's rows and columns, with the columns a "
            f"multiple of {RUN}"
        )
    return given[0], given[1]


def _blocks_of_weights(where: str, weights: dict[str, Any]) -> Iterator[Block]:
    _require(where, {"type": "int"} | weights, _ALLOWED_OF_WEIGHTS)  # "int" is the default
    if weights.get("block_structure") is not None:
        given = weights["block_structure"]
        sizes = [int(size) for size in re.findall(r"\d+", given)] if type(given) is str else given
        yield _block(f"{where}.block_structure", sizes)  # early writers spelled it "128x128"
    elif weights.get("group_size") not in (None, -1):
        yield _block(f"the block of {where}.group_size", [1, weights["group_size"]])
    elif weights.get("strategy") in ("tensor", "channel"):
        yield WHOLE if weights["strategy"] == "tensor" else 1, WHOLE


def _blocks_of(where: str, settings: dict[str, Any]) -> Iterator[Block]:
    """It also refuses whatever Plait cannot honour."""
    _require(where, settings, _ALLOWED)
    sparsity = _object(f"{where}.sparsity_config", settings.get("sparsity_config"))
    _require(f"{where}.sparsity_config", sparsity, {"format": ("dense",)})  # zeros are then stored
    if settings.get("weight_block_size") is not None:
        yield _block(f"{where}.weight_block_size", settings["weight_block_size"])
    if weights := _object(f"{where}.weights", settings.get("weights")):
        yield from _blocks_of_weights(f"{where}.weights", weights)
    for name in ("config_groups", "quantized_layers"):
        for key, group in _object(f"{where}.{name}", settings.get(name)).items():
            if name == "config_groups" and isinstance(group, list):  # a scheme's name, and targets
                _require(f"{where}.{name}", {"scheme": key}, {"scheme": ("FP8", "FP8_DYNAMIC")})
            else:
                yield from _blocks_of(f"{where}.{name}.{key}", _object(key, group))
    if inner := _object(f"{where}.quantization", settings.get("quantization")):
        yield from _blocks_of(f"{where}.quantization", inner)
    if block := _ALGORITHMS.get(settings.get("quant_algo", "")):
        yield block


def quantisation_of(where: str, given: Any) -> Quantisation:
    """From a `quantization_config`, or ModelOpt's hf_quant_config.json. `where` names it."""
    if not (settings := _object(where, given)):
        return Quantisation()
    method = settings.get("quant_method")
    inner = _object(f"{where}.quantization", settings.get("quantization"))
    if method is None and "quant_algo" in settings | inner:  # older ModelOpt does not name itself
        method = "modelopt"
    methods = list(dict.fromkeys(each.method for each in FORMATS))
    if method not in methods:
        found = f"by {method!r}" if method else f"as {settings!r:.200}"
        raise ValueError(
            f"{where} says that the model is quantised {found}, which Plait cannot read; expected "
            f"a quant_method among {', '.join(methods)}"
        )
    blocks = [*_blocks_of(where, settings), *[MX_BLOCK] * method.startswith("mx")]
    return Quantisation(method, tuple(dict.fromkeys(blocks)), settings)
