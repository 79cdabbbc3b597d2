"""Loads a transformers model onto Plait, with its weights left as they are stored."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from plait import _core
from plait._group import Group, agree, counted, place_of
from plait.torch._models.add_streams import as_original_config, restore_streams
from plait.torch._models.patch import patch
from plait.torch._operators.routes import DTYPES

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# Model cards give these, and with these values they ask for nothing that is not done anyway.
_HARMLESS_OPTIONS = {
    "device_map": ("cpu", "auto"),
    "low_cpu_mem_usage": (True, False),
    "trust_remote_code": (True, False),
    "use_safetensors": (True,),
}


@contextlib.contextmanager
def _without_weights() -> Iterator[None]:
    """This thread's new parameters take no memory. Buffers, such as rotary tables, are real."""
    thread = threading.get_ident()

    def blank(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(blank), torch.device("cpu"):
        yield


def _folder_or_name(path: Any) -> str:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    is_known = isinstance(name, str) and (
        os.path.isdir(name)
        or (re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not os.path.exists(name))
    )
    if not is_known:
        raise ValueError(f"path is {name!r}; expected a folder, or a model's name on the hub")
    return str(name)


def _require_known_format(path: str, config: Any) -> None:
    settings = getattr(config, "quantization_config", None) or {}
    if settings and settings.get("quant_method") != "fp8":
        raise ValueError(
            f"{path} is quantised by {settings.get('quant_method')!r}, which Plait cannot read; "
            "expected 'fp8', with or without MXFP4 experts, or no quantisation"
        )
    block = settings.get("weight_block_size") or ()
    if any(size & (size - 1) for size in block):
        raise ValueError(f"{path} has a weight_block_size of {block}; expected powers of two")


def _dtype_of(given: Any, config: Any) -> torch.dtype:
    dtype: Any = (config.dtype or torch.bfloat16) if given in (None, "auto") else given
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in DTYPES[1:]:
        raise TypeError(f"dtype is {dtype!r}; expected one of {DTYPES[1:]}")
    return dtype  # type: ignore[no-any-return]


@counted
def from_pretrained(
    path: str | os.PathLike[str], *, dtype: Any = None, group: Group | None = None, **kwargs: Any
) -> Any:
    """Returns a transformers model on the CPU, as `patch(model, whole=True)` leaves one.

    FP8 and MXFP4 weights stay quantised, so the model takes the memory that its files do.

    Args:
        path: A folder, or a model's name on the Hugging Face hub. Weights must be safetensors.
        dtype: Of the activations and the unquantised weights. The default is the config's.
        group: Splits the model over these ranks, for inference. All of them call this, and then
            call the model with the same inputs.
        kwargs: The hub's options, such as `revision` and `token`; `attn_implementation`; and
            changes to the config. A checkpoint's own code is never run.
    """
    transformers = importlib.import_module("transformers")
    from plait.torch._models.pretrained import (  # these import transformers too
        files,
        split,
        weights,
    )

    path = _folder_or_name(path)
    if group is not None:
        place_of(group, None)
    hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    for name, harmless in _HARMLESS_OPTIONS.items():
        if (value := kwargs.pop(name, None)) not in (None, *harmless):
            raise ValueError(f"{name} is {value!r}; Plait's from_pretrained takes only {harmless}")
    if (file := files.find(path, "config.json", hub)) is None:
        raise ValueError(f"path is {path!r}, which has no config.json")
    with files.as_plain_json(file, as_original_config) as folder:
        config, unknown = transformers.AutoConfig.from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=False, **kwargs
        )
    config.name_or_path = path
    if unknown := sorted(set(unknown) & set(kwargs)):
        raise TypeError(
            f"from_pretrained has no option {unknown[0]}, nor has {type(config).__name__}"
        )
    _require_known_format(path, config)
    stored = files.list_tensors(path, hub)
    is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    builder = (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )
    with _without_weights():
        model = builder.from_config(config, dtype=_dtype_of(dtype, config), trust_remote_code=False)
    restore_streams(model)
    patch(model, whole=True)
    cuts = {} if group is None or group.size == 1 else split.plan(model, group)
    with torch.no_grad():
        weights.load(model, stored, cuts)
    if file := files.find(path, "generation_config.json", hub):
        with files.as_plain_json(file) as folder:
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if group is not None and group.size > 1:
        split.guard(model, group, cuts)
        # Ranks whose kernels gave other bits could choose different experts for a token.
        isa = _core.cpu_info()["isa"]
        level = f"PLAIT_ISA={isa}" if isa in ("portable", "amx") else "the common bits"
        size = f"{sum(math.prod(each.shape) for each in stored.values())} stored values"
        agree(group, "from_pretrained", type(model).__name__, size, model.dtype, level)
    return model.eval()
