"""Hands a checkpoint's config and the places of its tensors to the library, which reads them."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from plait import _core
from plait._checkpoint import Checkpoint, Folder, Tensor, dtype_named, stored_dtype
from plait._checkpoint.checkpoint import ADAPTER, fetch_settings
from plait._checkpoint.safetensors import Array
from plait._types import ALL_TYPES

Progress = Callable[[int, int], None]

QUANTISATIONS = ("fp8", "mxfp4")  # in the order of plait_quantize, after its 0
_CODES = {each.full_name: each.code for each in ALL_TYPES}
_MOST_DEPTH = 16  # of a config's nesting


class Options(NamedTuple):
    """The fields of plait_model_options. 0 and None are their defaults."""

    dtype: str | None
    quantize: str | None
    cache_bytes: int
    step_tokens: int
    prefix_cache: bool


def open_checkpoint(path: Any, hub: dict[str, Any]) -> Checkpoint:
    """Reads only the small files, and refuses what they rule out before any large download."""
    folder = Folder(path, **hub)
    if ADAPTER in fetch_settings(folder):
        raise ValueError(
            f"path is {str(folder)!r}, which has an adapter; the runtime takes none. Load it with "
            "plait.torch.from_pretrained, or merge the adapter and save the model"
        )
    checkpoint = Checkpoint(folder)
    _core.check_family(_as_text(checkpoint.config.get("model_type")))
    return checkpoint


def list_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Downloads the weights, and leaves out those that are no part of the model."""
    tensors = checkpoint.list_tensors()
    layers = checkpoint.config.get("num_hidden_layers")
    spare = checkpoint.spare(tensors, layers if isinstance(layers, int) else 0)
    return {name: tensor for name, tensor in tensors.items() if name not in spare}


def load(
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    options: Options,
    progress: Progress,
    group: int = 0,
) -> _core.Model:
    kept: list[Any] = []  # arrays that the library reads from memory
    stored = [
        (
            name,
            _describe(tensor.stored, kept),
            tensor.scales and _describe_scales(tensor, kept),
            *(tensor.block or (0, 0)),
        )
        for name, tensor in tensors.items()
    ]
    dtype = dtype_named(options.dtype) or checkpoint.stated_dtype() or stored_dtype(tensors)
    return _core.Model(
        list(_flatten(checkpoint.config)),
        stored,
        _CODES[dtype],
        QUANTISATIONS.index(options.quantize) + 1 if options.quantize else 0,
        options.cache_bytes,
        options.step_tokens,
        options.prefix_cache,
        group,
        progress,
    )


@contextlib.contextmanager
def progress_bar(is_shown: bool) -> Iterator[Progress]:
    """On the standard error stream, if that is a terminal or a notebook."""
    from rich import console, progress  # they take a while to import

    screen = console.Console(stderr=True)
    with progress.Progress(
        "Loading",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=screen,
        transient=True,
        disable=not (is_shown and (screen.is_terminal or screen.is_jupyter)),
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    if len(path) > _MOST_DEPTH:
        raise ValueError(f"the config's {path[0]} is nested more than {_MOST_DEPTH} deep")
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, (*path, _as_text(name).replace(".", "\\.")))
    else:
        yield ".".join(path), _as_text(value)


def _as_text(value: Any) -> str:
    text = json.dumps(value)
    return text[1:-1] if isinstance(value, str) else text


def _in_memory(values: Any, kept: list[Any]) -> tuple[Any, ...]:
    kept.append(values := np.ascontiguousarray(values))
    return _CODES[values.dtype.name], values.shape, None, values.ctypes.data


def _describe(array: Array, kept: list[Any]) -> tuple[Any, ...]:
    if array.dtype in _CODES:
        return _CODES[array.dtype], array.shape, os.fsencode(array.file), array.offset
    return _in_memory(array.read().astype(np.float32 if "float" in array.dtype else np.int64), kept)


def _describe_scales(tensor: Tensor, kept: list[Any]) -> tuple[Any, ...]:
    assert tensor.scales is not None
    if tensor.scales.type in ("F32", "F16", "BF16", "F8_E8M0", "U8"):
        return _describe(tensor.scales, kept)
    if len(tensor.shape) == 2:
        return _in_memory(tensor.read_scales(), kept)
    return _in_memory([tensor[index].read_scales() for index in range(tensor.shape[0])], kept)
