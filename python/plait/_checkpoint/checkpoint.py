"""A model's settings and tensors."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from plait._checkpoint import formats, scales, shards, streams
from plait._checkpoint.folder import Folder, read_json
from plait._checkpoint.tensor import Tensor

_CONFIG, _GENERATION, _MODELOPT = "config.json", "generation_config.json", "hf_quant_config.json"
ADAPTER = "adapter_config.json"

# A config builds a list of each of these lengths, so a wild one would hang whatever reads it.
_LIMITS = {r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth": 1 << 12, r"num_labels": 1 << 20}
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d{1,9})\.")
_OF_MTP_LAYER = re.compile(r"\.(eh_proj|enorm|hnorm)\.")
_SPARE = re.compile(
    r"(^|\.)mtp(_layers)?\.|\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias)$"
    r"|\.(attn|attention)\.bias$"  # GPT-2's causal mask
)
_DTYPES = {
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def require_limits(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            require_limits(value)
        for pattern, most in _LIMITS.items():
            if isinstance(value, int) and value > most and re.fullmatch(pattern, name):
                raise ValueError(f"{name} is {value}; the limit is {most}")


def dtype_named(given: Any) -> str | None:
    """NumPy's name for the type of a model, however it is spelled. "auto" gives None."""
    if given is None or given == "auto":
        return None
    if (name := str(given).removeprefix("torch.")) not in _DTYPES:
        raise TypeError(f"dtype is {given}; expected float32, float16 or bfloat16")
    return _DTYPES[name]


def stored_dtype(tensors: dict[str, Tensor]) -> str:
    """That of the first unquantised weight, which transformers takes where the config has none."""
    dtypes = (each.format for each in tensors.values() if "float" in each.format)
    return str(dtype_named(next(dtypes, "bfloat16")))


def _quantisation_in(config: dict[str, Any]) -> Any:
    """A model of text and images may keep it with its text model's settings."""
    text = config.get("text_config")
    for settings in (config, text if isinstance(text, dict) else {}):
        for name in ("quantization_config", "compression_config"):
            if settings.get(name):
                return settings[name]
    return None


def _layers_in(config: dict[str, Any]) -> int:
    text = config.get("text_config")
    settings = config | text if isinstance(text, dict) else config
    counts = (settings.get(name) for name in ("num_hidden_layers", "n_layer", "num_layers"))
    return next((count for count in counts if isinstance(count, int)), 0)


class Checkpoint:
    """Making one reads only the small files, and raises for whatever they alone rule out.

    Args:
        folder: Where it is.
        config: In place of the folder's config.json.
        variant: As in `model.fp16.safetensors`, whose variant is "fp16".

    Attributes:
        config: What config.json holds. A model with streams has its original model_type here, and
            the settings of its streams under "plait_streams".
        generation: What generation_config.json holds, or None if there is no such file.
        has_own_names: Whether the tensors are known to have the names of transformers' state dict,
            and not a family's older ones. Those of a model with streams do, from format 2 on.
        quantisation: The method, and the blocks that the settings name.
    """

    def __init__(
        self, folder: Folder, config: dict[str, Any] | None = None, variant: str | None = None
    ) -> None:
        fetch_settings(folder)
        self.folder, self._variant = folder, variant
        own = folder.read_json(_CONFIG)
        if own is None and config is None:
            adapter = ", but an adapter" if folder.fetch(ADAPTER) else ""
            raise folder.lacks(f"no {_CONFIG}{adapter}")
        own = streams.as_original(own or {})
        self.config = own if config is None else streams.as_original(config)
        require_limits(self.config)
        self.generation = folder.read_json(_GENERATION)
        # How the weights are stored is a fact about the files, which another config cannot change.
        stated = self.config | own
        self.has_own_names = own.get(streams.KEY, {}).get("format", 1) > 1
        self._stated_layers = _layers_in(own)
        self._weights_file = stated.get("transformers_weights")
        in_config = formats.quantisation_of(
            f"{folder}: quantization_config", _quantisation_in(stated)
        )
        apart = formats.quantisation_of(f"{folder}: {_MODELOPT}", folder.read_json(_MODELOPT))
        self.quantisation = in_config if in_config.method else apart

    def list_tensors(self) -> dict[str, Tensor]:
        """By their stored names. Scales are with their weights, and are not listed."""
        arrays = shards.find_arrays(self.folder, self._variant, self._weights_file)
        if self.config.get(streams.KEY):
            renamed = (replace(each, key=streams.own_name(key)) for key, each in arrays.items())
            arrays = {each.key: each for each in renamed}
        return scales.pair_with_scales(arrays, self.quantisation)

    def spare(self, tensors: dict[str, Tensor], layers: int) -> set[str]:
        """The names that a model of this many layers may leave out and still be the same model.

        They are those of the layers that predict further tokens (MTP), of tables that a model works
        out for itself, of scales for activations and the KV cache, and of layers which config.json
        has but the caller has asked to leave out.
        """
        numbers = {name: int(found[1]) for name in tensors if (found := _LAYER.search(name))}
        spare = {number for name, number in numbers.items() if _OF_MTP_LAYER.search(name)}
        return {
            name for name in tensors if _SPARE.search(name) or formats.PASSED_OVER.search(name)
        } | {
            name
            for name, number in numbers.items()
            if number >= layers and (number in spare or number < self._stated_layers)
        }

    def stated_dtype(self) -> str | None:
        """Of the unquantised weights, if the config gives one. Some give that of their codes."""
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        return None if "float8" in str(stated) else dtype_named(stated)

    def fp8_settings(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """The quantization_config for these weights, once they are stored as transformers' FP8."""
        method, named, settings = self.quantisation
        blocks = {each.block for each in tensors.values() if each.format == "fp8"}
        # `Joined` gives finer scales for other blocks, which a reader can infer from their shapes.
        is_shared = (
            len(named) == 1 and blocks <= set(named) and math.prod(named[0]).bit_count() == 1
        )
        return ((settings or {}) if method == "fp8" else {}) | {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",  # as the activations' scales are not kept
            "weight_block_size": list(named[0]) if is_shared else None,
        }


def fetch_settings(folder: Folder) -> set[str]:
    """Downloads all the small files at once, and returns the names of those that there are."""
    return set(folder.fetch(_CONFIG, _GENERATION, _MODELOPT, ADAPTER))


def read_config(given: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """From a config object, a JSON file, or the config.json of a folder or of a name on the hub."""
    if given is None or hasattr(given, "model_type"):
        return None if given is None else dict(given.to_dict())
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"config is {given!r:.200}; expected a config, or a path to one")
    if os.path.isfile(given):
        return read_json(Path(given))
    return Checkpoint(Folder(given, **hub)).config
