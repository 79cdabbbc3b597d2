"""Gives a blank model the weights of a checkpoint, each read straight into its place."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading

from plait._checkpoint import Joined
from plait.torch._models.fp8_table import Fp8Table
from plait.torch._models.patch import parts
from plait.torch._models.patch.parts import SCALES
from plait.torch._models.pretrained.blank import put
from plait.torch._models.pretrained.names import Converted, Source, as_numpy
from plait.torch._models.pretrained.split import Cut
from plait.torch._operators.library import empty_weight


def _dtype_of(model: Any, name: str, module: nn.Module, blank: Tensor) -> torch.dtype:
    # With an fp32 weight, such a norm would turn all that follows it to fp32.
    if isinstance(module, parts.Norm) and module.plait_follows_weight_dtype():
        return cast(torch.dtype, model.config.dtype)
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if blank.dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = blank.is_floating_point() and any(re.search(pattern, name) for pattern in kept)
    return torch.float32 if is_kept else blank.dtype


def _read_values(source: Source, cut: Cut | None, dtype: torch.dtype) -> Tensor:
    if isinstance(source, Converted):
        values = source.make()
        if cut:
            runs = [values.movedim(cut.axis, 0)[each] for each in cut.kept]
            values = torch.cat(runs).movedim(0, cut.axis)
        return empty_weight(values.shape, dtype).copy_(values)
    values = empty_weight(source.shape, dtype)
    source.read_values(as_numpy(values))
    return values


def _read_codes(source: Joined, groups: int) -> tuple[Tensor, Tensor, tuple[int, int]]:
    first = source.pieces[0]
    shape = (*source.shape[:-1], source.shape[-1] // first.values_per_element)
    # transformers takes FP4 only as int8.
    codes = empty_weight(shape, torch.float8_e4m3fn if first.format == "fp8" else torch.int8)
    source.read_codes(codes.view(torch.uint8).numpy())
    grid, block = source.read_scales(groups)
    scales = empty_weight(grid.shape, getattr(torch, grid.dtype.name))
    as_numpy(scales)[:] = grid.ravel()
    return codes, scales, block


def load(model: Any, sources: dict[str, Source], cuts: dict[str, Cut]) -> None:
    """The model is patched already, so its modules say which can take a quantised weight."""
    state, names_of = model.state_dict(keep_vars=True), defaultdict(list)
    for name, blank in state.items():
        names_of[id(blank)].append(name)  # a tied weight has two
    widened = []
    for name in {id(state[name]): name for name in sources}.values():
        source, blank, cut = sources[name], state[name], cuts.get(name)
        names, (path, _, own) = names_of[id(blank)], name.rpartition(".")
        module = model.get_submodule(path)
        dtype = _dtype_of(model, name, module, blank)
        if isinstance(source, Joined) and cut:
            source = source.share(*cut)
        has_codes = isinstance(source, Joined) and source.has_codes and len(names) == 1
        if has_codes and isinstance(module, parts.Product) and own in module.plait_weights:
            # save_pretrained cuts the scales of experts' gates and ups apart.
            groups = 2 if own == "gate_up_proj" else getattr(module, "n_groups", 1)
            codes, scales, block = _read_codes(cast(Joined, source), groups)
            for suffix, tensor in (("", codes), (SCALES, scales)):
                put(model, name + suffix, nn.Parameter(tensor, requires_grad=False))
            if cut and cut.axis == -1:
                cast(Any, module).plait_split.block = block
        elif has_codes and _is_fp8_table(model, module, source):
            codes = empty_weight(source.shape, torch.float8_e4m3fn)
            cast(Joined, source).read_codes(codes.view(torch.uint8).numpy())
            scale = torch.tensor(float(source.pieces[0].read_scales()[0, 0]))
            model.set_submodule(path, Fp8Table(codes, scale, dtype))
        else:
            widened += [piece.name for piece in source.pieces if piece.scales]
            tensor = _read_values(source, cut, dtype)
            if isinstance(blank, nn.Parameter):
                tensor = nn.Parameter(tensor, blank.requires_grad)
            for each in names:
                put(model, each, tensor)
    if widened:
        warnings.warn(
            f"{len(widened)} quantised weights, such as {widened[0]}, are widened and take more "
            "memory than their files, as no kernel of Plait's stands for their modules",
            stacklevel=1,
        )


def _is_fp8_table(model: Any, module: nn.Module, source: Source) -> bool:
    """transformers takes a model's dtype from its first weight, so the input's table is not one."""
    first, *others = source.pieces
    return (
        type(module) is nn.Embedding
        and module is not model.get_input_embeddings()
        and (first.format, first.scales and first.scales.shape) == ("fp8", (1, 1))
        and all(piece.scales == first.scales for piece in others)
    )


def describe_quantisation(model: Any, settings: dict[str, Any]) -> None:
    """Whatever format it came from, the model now is, and is saved as, transformers' FP8."""
    for config in (model.config, model.config.get_text_config()):
        for name in ("quantization_config", "compression_config"):
            vars(config).pop(name, None)
    scales = [name for name in model.state_dict() if name.endswith(SCALES)]
    tables = [name for name, each in model.named_modules() if isinstance(each, Fp8Table)]
    if not scales and not tables:
        return
    wide = [
        name
        for name, each in model.named_modules()
        if isinstance(each, parts.Product) and not any(map(_has_scales, each._parameters))
    ]
    lists = {"modules_to_not_convert": wide, "modules_to_convert": tables or None}
    model.config.quantization_config = lists | settings
    # Whatever gives a weight its stored name, or cuts it into experts, must do so to its scales.
    for each in list(model._weight_conversions):
        sources, (target, *_) = (
            [pattern.removesuffix("$") + SCALES for pattern in patterns]
            for patterns in (each._original_source_patterns, each._original_target_patterns)
        )
        if any(name.endswith(each.target_patterns[0] + SCALES) for name in scales):
            steps = [each.operations] if isinstance(each, loading.WeightConverter) else []
            twin = type(each)(sources, target, *steps)
            twin.scope_prefix, twin.base_model_prefix = each.scope_prefix, each.base_model_prefix
            model._weight_conversions.append(twin)


def _has_scales(name: str) -> bool:
    return name.endswith(SCALES)
