"""Where each stored tensor belongs in a model, by transformers' own tables of names."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from transformers import conversion_mapping
from transformers import core_model_loading as loading

from plait.torch._models.patch.parts import SCALES
from plait.torch._models.pretrained.files import Stored

# Activations are not quantised, and rotary tables are worked out.
_UNUSED = (r"activation_scale$", r"input_scale$", r"rotary_emb\.inv_freq$")


@dataclass
class Sources:
    """The pieces of one tensor: `parts[p][e]` is part p, such as the gate, of expert e."""

    parts: list[list[Stored]] = field(default_factory=list)
    is_stacked: bool = False  # else each part has one piece, and there is no axis of experts
    axis: int = 0  # of a piece, along which the parts follow each other


def scales_of(weight: Stored, stored: dict[str, Stored]) -> Stored | None:
    """By transformers' name for them, or by DeepSeek's."""
    keys = (weight.key + SCALES, re.sub(r"\.weight$", ".scale", weight.key))
    return next((stored[key] for key in keys if key != weight.key and key in stored), None)


def _sources_of(name: str, converter: Any, pieces: dict[str, list[Stored]]) -> Sources:
    steps = {type(step).__name__: getattr(step, "dim", None) for step in converter.operations}
    is_stacked = steps.get("MergeModulelist") == 0
    if len(steps) != is_stacked + ("Concatenate" in steps) or len(converter.target_patterns) > 1:
        raise ValueError(
            f"{name} is made from its stored form by {', '.join(steps)}, which Plait cannot do"
        )
    parts = [
        sorted(pieces[pattern], key=lambda piece: loading.dot_natural_key(piece.key))
        for pattern in converter.source_patterns
    ]
    if len({len(part) for part in parts}) > 1:
        counts = ", ".join(
            f"{len(part)} of {pattern}"
            for part, pattern in zip(parts, converter.source_patterns, strict=True)
        )
        raise ValueError(f"the checkpoint lacks some of {name}: it has {counts}")
    return Sources(parts, is_stacked, (steps.get("Concatenate") or is_stacked) - is_stacked)


def match(model: Any, stored: dict[str, Stored]) -> dict[str, Sources]:
    """By the names in the model's state dict. Scales go with their weights, and are left out."""
    state = model.state_dict()
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    scales = {found.key for each in stored.values() if (found := scales_of(each, stored))}
    unused = [*_UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())]

    matched: dict[str, Sources] = {}
    merged: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    unexpected = []
    for key, piece in stored.items():
        name, pattern = key, None
        if key in scales and key not in state:
            continue
        if key not in state:
            name, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
        if name not in state:
            unexpected += [key] * (not any(re.search(each, key) for each in unused))
        elif pattern is None:
            matched[name] = Sources([[piece]])
        else:
            merged[name][pattern].append(piece)
    for name, pieces in merged.items():
        converter = next(each for each in converters if next(iter(pieces)) in each.source_patterns)
        matched[name] = _sources_of(name, converter, pieces)
    if unexpected:
        warnings.warn(
            f"the model has no place for {len(unexpected)} stored tensors, such as {unexpected[0]}",
            stacklevel=3,
        )
    return matched


def split_scales_when_saved(model: Any) -> None:
    """`save_pretrained` splits stacked experts again. This has it do the same to their scales."""
    names = [name for name in model.state_dict() if name.endswith(SCALES)]
    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    of_scales = [
        loading.WeightConverter(
            [pattern + SCALES for pattern in each._original_source_patterns],
            each._original_target_patterns[0] + SCALES,
            each.operations,
        )
        for each in transforms
        if isinstance(each, loading.WeightConverter)
        and any(name.endswith(each.target_patterns[0] + SCALES) for name in names)
    ]
    if of_scales:
        kept = [each for each in transforms if not isinstance(each, loading.PrefixChange)]
        model._weight_conversions = kept + of_scales
