"""Where each stored tensor belongs in a model, by transformers' own tables of names."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from plait._checkpoint import Checkpoint, Joined, Tensor
from plait._checkpoint.joined import in_order
from plait._checkpoint.safetensors import numpy_type


class Converted(NamedTuple):
    """A weight that is made by more than joining rows, and so from its pieces' values."""

    shape: tuple[int, ...]
    pieces: list[Tensor]
    make: Callable[[], torch.Tensor]


Source = Joined | Converted


def as_numpy(tensor: torch.Tensor) -> Any:
    """A flat view, even of the types that torch will not hand to NumPy."""
    dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
    return tensor.view(-1).view(torch.uint8).numpy().view(dtype)


def values_of(piece: Tensor, device: str) -> torch.Tensor:
    dtype = torch.float32 if piece.scales else getattr(torch, piece.format)
    values = torch.empty(piece.shape, dtype=dtype, device=device)
    if device != "meta":
        Joined.of([[piece]]).read_values(as_numpy(values))
    return values.mT if piece.is_transposed else values


def _sources(model: Any, name: str, converter: Any, found: dict[Any, list[Tensor]]) -> Any:
    """What a converter of transformers', or None, makes from the pieces of each of its patterns."""
    patterns = converter.source_patterns if converter else [None]
    parts = in_order(name, [found[pattern] for pattern in patterns])
    pieces = [piece for part in parts for piece in part]
    operations = converter.operations if converter else ()
    steps = [(type(each).__name__, vars(each).get("dim")) for each in operations]
    if not any(piece.is_transposed or (steps and len(piece.shape) != 2) for piece in pieces):
        if steps in ([], [("Concatenate", 0)]):
            return {name: Joined.of([pieces])}
        if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return {name: Joined.of([list(each) for each in zip(*parts, strict=True)], True)}

    def convert(device: str) -> Any:
        if converter is None:
            return {name: values_of(pieces[0], device)}
        own = copy.deepcopy(converter)
        for pattern, part in zip(patterns, parts, strict=True):
            for piece in part:
                own.add_tensor(name, piece.name, pattern, values_of(piece, device))
        made = own.convert(name, model=model, config=model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    return {
        key: Converted(tuple(blank.shape), pieces, lambda key=key: convert("cpu")[key])  # type: ignore[misc]
        for key, blank in convert("meta").items()
    }


def _refuse_strays(model: Any, strays: dict[str, str]) -> None:
    """Another head, beside the model, changes nothing. Anything inside the model would."""
    modules = {name for name, _ in model.named_modules() if name}
    body = {model.base_model_prefix, *dict(model.base_model.named_children())}
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(^|\.)pooler\."]
    is_ignored = re.compile("|".join(ignored)).search
    keys = [key for key, name in strays.items() if not is_ignored(key) and not is_ignored(name)]
    for key in keys:
        if strays[key].split(".")[0] in body or strays[key].rpartition(".")[0] in modules:
            raise ValueError(
                f"the files hold {key}, but the config makes a {type(model).__name__} that has no "
                "place for it"
            )
    if keys:
        warnings.warn(f"{type(model).__name__} leaves out the stored {keys[0]}", stacklevel=1)


def match(model: Any, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, Source]:
    """By the names in the model's state dict. It raises unless the files and the model fit."""
    state, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found: dict[str, dict[Any, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    spare, strays = checkpoint.spare(tensors, layers), {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if key in state and (checkpoint.has_own_names or name not in state):
            name, pattern = key, None
        if name in state:
            found[name][pattern].append(tensors[key])
        elif key not in spare:
            strays[key] = name
    sources: dict[str, Source] = {}
    for name, pieces in found.items():
        keys = [piece.name for part in pieces.values() for piece in part]
        if None in pieces and len(keys) > 1:
            raise ValueError(f"{name} is stored twice, as {pieces[None][0].name} and in {keys}")
        converter = next((each for each in converters if {*pieces} & {*each.source_patterns}), None)
        sources |= _sources(model, name, converter, pieces)

    filled = {id(state[name]) for name in sources}  # a tied weight has two names
    optional = "|".join(model._keys_to_ignore_on_load_missing or ["^$"])
    if missing := [n for n in state if id(state[n]) not in filled and not re.search(optional, n)]:
        raise ValueError(
            f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        )
    _refuse_strays(model, strays)
    for name, source in sources.items():
        stored, blank = source.pieces[0].stored, state[name]
        if source.shape != blank.shape:
            raise ValueError(
                f"{name} is stored with shape {list(source.shape)}; the config expects "
                f"{list(blank.shape)} ({stored.key} is {stored})"
            )
        if any(piece.is_floating != blank.is_floating_point() for piece in source.pieces):
            raise ValueError(f"{stored.key} is stored as {stored.type}; expected {blank.dtype}")
    if model.__dict__.get("_weight_conversions") is None:  # how save_pretrained names them again
        model._weight_conversions = [each for each in transforms if each.was_used()]
    return sources
