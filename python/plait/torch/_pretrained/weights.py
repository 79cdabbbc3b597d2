"""Gives a model that has no weights those of a checkpoint, each read straight into its place."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from plait.torch._library import empty_weight
from plait.torch._operators import linear
from plait.torch._patch import parts
from plait.torch._plain_layers import block_length
from plait.torch._pretrained import files, names
from plait.torch._pretrained.files import Stored
from plait.torch._pretrained.names import Sources


def _shape_of(name: str, sources: Sources) -> tuple[int, ...]:
    first = sources.parts[0][0]
    for part in sources.parts:
        expected = list(first.shape)
        expected[sources.axis : sources.axis + 1] = part[0].shape[sources.axis : sources.axis + 1]
        for piece in part:
            if (piece.format, list(piece.shape)) != (first.format, expected):
                raise ValueError(
                    f"{piece.key} is {piece.format} {list(piece.shape)}; expected {first.format} "
                    f"{expected}, like the other pieces of {name}"
                )
    shape = list(first.shape)
    if len(sources.parts) > 1:
        shape[sources.axis] = sum(part[0].shape[sources.axis] for part in sources.parts)
    return (len(sources.parts[0]), *shape) if sources.is_stacked else tuple(shape)


def _places(sources: Sources, whole: Tensor) -> Iterator[tuple[Stored, Tensor]]:
    for index, target in enumerate(whole if sources.is_stacked else [whole]):
        pieces = [part[index] for part in sources.parts]
        targets = (
            [target]
            if len(pieces) == 1
            else target.split([piece.shape[sources.axis] for piece in pieces], sources.axis)
        )
        yield from zip(pieces, targets, strict=True)


def _block_rows(piece: Stored, scales: Stored, depth: int, block: Any) -> int:
    """The rows that each scale covers, once `linear` has accepted the two."""
    codes = torch.empty(piece.shape[-2:], dtype=piece.dtype, device="meta")
    grid = torch.empty(scales.shape[len(piece.shape) - 2 :], dtype=scales.dtype, device="meta")
    # Finer scales than the config's are those that `_scales` has made.
    is_configured = piece.dtype.is_floating_point and grid.dim() == 2 and len(grid) < len(codes)
    try:
        linear(
            torch.empty(depth, device="meta"),
            codes,
            scales=grid,
            block=block if is_configured else None,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{piece.key} cannot be read with {scales.key}: {error}") from None
    return block_length(len(codes), grid.shape[0] if grid.dim() else 1)


def _scales(
    name: str,
    sources: Sources,
    stored: dict[str, Stored],
    depth: int,
    groups: int,
    block: Any,
    copies: list[Any],
) -> Tensor:
    """Where parts or groups would cut through a block, each row gets its own copy of its scales."""
    found = [[names.scales_of(piece, stored) for piece in part] for part in sources.parts]
    for part, scales in zip(sources.parts, found, strict=True):
        if None in scales:
            piece = part[scales.index(None)]
            raise ValueError(f"{piece.key} is stored as {piece.format}, but it has no scales")
    own = Sources(found, sources.is_stacked, sources.axis)  # type: ignore[arg-type]
    firsts = [(part[0], scales[0]) for part, scales in zip(sources.parts, own.parts, strict=True)]
    blocks = [_block_rows(piece, scales, depth, block) for piece, scales in firsts]
    is_whole = len(firsts) == 1 and groups == 1
    is_aligned = (
        len(set(blocks)) == 1
        and blocks[0] & (blocks[0] - 1) == 0
        and all(
            len(scales.shape) == len(piece.shape) and piece.shape[-2] % (groups * blocks[0]) == 0
            for piece, scales in firsts
        )
    )
    if is_whole or is_aligned:
        whole = empty_weight(_shape_of(name + parts.SCALES, own), own.parts[0][0].dtype)
        copies += _places(own, whole)
        return whole

    def by_row(piece: Stored, scales: Stored, rows: int) -> Tensor:
        grid = scales.read()
        grid = grid.view(*grid.shape, *[1] * (2 - grid.dim()))
        bits = grid.view(torch.uint8) if grid.element_size() == 1 else grid
        return bits[torch.arange(piece.shape[0]) // rows]

    each = [
        torch.cat(
            [
                by_row(part[index], scales[index], rows)
                for part, scales, rows in zip(sources.parts, own.parts, blocks, strict=True)
            ]
        )
        for index in range(len(sources.parts[0]))
    ]
    return (torch.stack(each) if sources.is_stacked else each[0]).view(own.parts[0][0].dtype)


def _dtype_of(model: Any, name: str, blank: Tensor) -> torch.dtype:
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if blank.dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = blank.is_floating_point() and any(re.search(pattern, name) for pattern in kept)
    return torch.float32 if is_kept else blank.dtype


def load(model: Any, stored: dict[str, Stored]) -> None:
    """The model is patched already, so its modules say which can take a quantised weight."""
    matched, state = names.match(model, stored), model.state_dict(keep_vars=True)
    loaded = {id(state[name]) for name in matched}  # a tied weight has two names
    if missing := [name for name, blank in state.items() if id(blank) not in loaded]:
        raise ValueError(
            f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        )
    copies: list[tuple[Stored, Tensor]] = []
    made: dict[int, Tensor] = {}
    block = (getattr(model.config, "quantization_config", None) or {}).get("weight_block_size")
    for name, sources in matched.items():
        path, _, own = name.rpartition(".")
        module, blank, first = model.get_submodule(path), state[name], sources.parts[0][0]
        if id(blank) in made:
            continue
        shape, expected, dtype = (
            _shape_of(name, sources),
            tuple(blank.shape),
            _dtype_of(model, name, blank),
        )
        is_quantised = blank.is_floating_point() and first.dtype.itemsize == 1
        if is_quantised:
            if not (isinstance(module, parts.Product) and own in module.plait_weights):
                raise ValueError(
                    f"{first.key} is stored as {first.format}, which Plait cannot read in {path}"
                )
            dtype = first.dtype
            expected = expected if dtype.is_floating_point else (*expected[:-1], expected[-1] // 2)
        elif (
            names.scales_of(first, stored)
            or first.dtype.is_floating_point != blank.is_floating_point()
        ):
            raise ValueError(
                f"{first.key} is stored as {first.format}, in a form that Plait cannot read"
            )
        if shape != expected:
            raise ValueError(
                f"{name} is stored with shape {list(shape)}; the config expects {list(expected)}"
            )
        if is_quantised:
            scales = _scales(
                name,
                sources,
                stored,
                blank.shape[-1],
                getattr(module, "n_groups", 1),
                block,
                copies,
            )
            setattr(module, own + parts.SCALES, nn.Parameter(scales, requires_grad=False))
        tensor = empty_weight(shape, dtype)
        copies += _places(sources, tensor)
        if isinstance(blank, nn.Parameter):
            tensor = nn.Parameter(tensor, blank.requires_grad and not is_quantised)
        made[id(blank)] = tensor
    files.copy_all(copies)
    for name, blank in state.items():
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, made[id(blank)])
    names.split_scales_when_saved(model)
