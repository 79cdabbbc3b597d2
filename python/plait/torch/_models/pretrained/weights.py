"""Gives a model that has no weights those of a checkpoint, each read straight into its place."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from plait.torch._models.patch import parts
from plait.torch._models.pretrained import files, names
from plait.torch._models.pretrained.files import Stored
from plait.torch._models.pretrained.names import Sources
from plait.torch._models.pretrained.split import Cut
from plait.torch._operators import linear
from plait.torch._operators.library import empty_weight
from plait.torch._operators.plain_layers import block_length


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


def _cut(name: str, sources: Sources, cut: Cut, per_byte: int) -> Sources:
    """The pieces of this rank's share. `per_byte` values share a stored element, along the rows."""
    axis = len(sources.parts[0][0].shape) + cut.axis
    if len(sources.parts) > 1 and sources.axis != axis:
        raise ValueError(f"{name} is stored in pieces that Plait cannot split over ranks")
    unit, kept, offset = per_byte if cut.axis == -1 else 1, [], 0
    for part in sources.parts:
        size = part[0].shape[axis]
        for own in cut.kept:
            begin, end = max(own.start // unit - offset, 0), min(own.stop // unit - offset, size)
            index = (slice(begin, end), slice(None))[: -cut.axis]
            kept += [[piece.part(piece.shape, *index) for piece in part]] if begin < end else []
        offset += size
    return Sources(kept, sources.is_stacked, axis)


def _block_of(piece: Stored, scales: Stored, depth: int, block: Any) -> tuple[int, int]:
    """What each scale covers, once `linear` has accepted the two."""
    codes = torch.empty((piece.whole or piece.shape)[-2:], dtype=piece.dtype, device="meta")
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
    down, across = (*grid.shape, 1, 1)[:2]
    return block_length(len(codes), down), block_length(depth, across)


def _scales(
    sources: Sources, stored: dict[str, Stored], depth: int, groups: int, block: Any
) -> tuple[Sources, tuple[int, int]]:
    """The pieces of a weight's scales, and the block that each will cover.

    Where parts, groups or ranks would cut through a block's rows, each row gets its own scales.
    """
    found: list[list[Any]] = [
        [names.scales_of(piece, stored) for piece in part] for part in sources.parts
    ]
    for part, scales in zip(sources.parts, found, strict=True):
        for piece, own in zip(part, scales, strict=True):
            if own is None:
                raise ValueError(f"{piece.key} is stored as {piece.format}, but it has no scales")
        _shape_of(f"the scales of {part[0].key}", Sources([scales], sources.is_stacked))
    firsts = [part[0] for part in sources.parts]
    blocks = [
        _block_of(piece, own[0], depth, block) for piece, own in zip(firsts, found, strict=True)
    ]
    height = blocks[0][0]
    is_whole = (
        len(firsts) == groups == 1
        and firsts[0].shape[-2] == (firsts[0].whole or firsts[0].shape)[-2]
    )
    if is_whole and firsts[0].whole is None:
        return Sources(found, sources.is_stacked), blocks[0]
    keeps_blocks = is_whole or (
        len(set(blocks)) == 1
        and height & (height - 1) == 0
        and all(
            piece.range_of(-2).start % height == piece.shape[-2] % (groups * height) == 0
            for piece in firsts
        )
    )

    def touched(piece: Stored, scales: Stored, block: tuple[int, int]) -> Stored:
        rows, stored_columns = piece.range_of(-2), piece.range_of(-1)
        per_byte = 1 if piece.dtype.is_floating_point else 2
        first, end = stored_columns.start * per_byte, stored_columns.stop * per_byte
        down: Any = slice(rows.start // block[0], -(-rows.stop // block[0]))
        if not keeps_blocks:
            down = torch.arange(rows.start, rows.stop) // block[0]
        grid = (*scales.shape, 1, 1)[: len(piece.shape)]
        return scales.part(grid, down, slice(first // block[1], -(-end // block[1])))

    own = [
        [touched(piece, each, block) for piece, each in zip(part, scales, strict=True)]
        for part, scales, block in zip(sources.parts, found, blocks, strict=True)
    ]
    return Sources(own, sources.is_stacked, sources.axis), (
        height if keeps_blocks else 1,
        blocks[0][1],
    )


def _dtype_of(model: Any, name: str, module: nn.Module, blank: Tensor) -> torch.dtype:
    # With an fp32 weight, such a norm would turn all that follows it to fp32.
    if isinstance(module, parts.Norm) and module.plait_follows_weight_dtype():
        return cast(torch.dtype, model.config.dtype)
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if blank.dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = blank.is_floating_point() and any(re.search(pattern, name) for pattern in kept)
    return torch.float32 if is_kept else blank.dtype


def load(model: Any, stored: dict[str, Stored], cuts: dict[str, Cut]) -> None:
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

    def allocate(name: str, sources: Sources, dtype: torch.dtype) -> Tensor:
        tensor = empty_weight(_shape_of(name, sources), dtype)
        copies.extend(_places(sources, tensor))
        return tensor

    for name, sources in matched.items():
        path, _, own = name.rpartition(".")
        module, blank, first = model.get_submodule(path), state[name], sources.parts[0][0]
        if id(blank) in made:
            continue
        shape, expected, dtype = (
            _shape_of(name, sources),
            tuple(blank.shape),
            _dtype_of(model, name, module, blank),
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
        if name in cuts:
            sources = _cut(name, sources, cuts[name], blank.shape[-1] // shape[-1])
        if is_quantised:
            groups = getattr(module, "n_groups", 1)
            scales, covered = _scales(sources, stored, blank.shape[-1], groups, block)
            grid = allocate(name + parts.SCALES, scales, scales.parts[0][0].dtype)
            setattr(module, own + parts.SCALES, nn.Parameter(grid, requires_grad=False))
            if name in cuts and cuts[name].axis == -1:
                module.plait_split.block = covered
        tensor = allocate(name, sources, dtype)
        if isinstance(blank, nn.Parameter):
            tensor = nn.Parameter(tensor, blank.requires_grad and not is_quantised)
        made[id(blank)] = tensor
    files.copy_all(copies)
    for name, blank in state.items():
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, made[id(blank)])
    names.split_scales_when_saved(model)
