"""Pairs each quantised weight with its scales, and works out the block that a scale covers."""

import math
import re

from plait._checkpoint import formats
from plait._checkpoint.formats import MX_BLOCK, RUN, WHOLE, Block, Format, Quantisation
from plait._checkpoint.safetensors import Array
from plait._checkpoint.tensor import Tensor

_CODES = ("F8_E4M3", "F4", "U8", "I8")
_SHARD = re.compile(r"\.shard_\d+(?=\.weight$)")


def count_blocks(size: int, length: int) -> int:
    return -(-size // length)


def default_length(size: int, count: int) -> int:
    """Of `count` blocks in `size` values, as `linear` infers it. It is 0 if none fits."""
    if count <= 1:
        return size * count
    power = 1 << (count_blocks(size, count) - 1).bit_length()
    return power if count_blocks(size, power) == count else 0 if size % count else size // count


def _block_of(
    weight: Tensor, scales: Array, grid: tuple[int, ...], named: tuple[Block, ...]
) -> Block:
    """One of the `named` blocks, or if the settings name none, the one that the shapes imply."""
    rows, columns = matrix = weight.shape[-2:]
    choices: tuple[Block, ...]
    if weight.format == "fp4":
        named = choices = (MX_BLOCK,)
    elif named:
        # One scale, or one for each row, can mean nothing else. Plait saves a scale for each row
        # where the parts of a weight meet inside a block.
        widths = (*(width for _, width in named), RUN, WHOLE)
        choices = (*named, (WHOLE, WHOLE), *((1, width) for width in widths))
    else:
        choices = ((default_length(rows, grid[0]), default_length(columns, grid[1])),)
    for height, width in choices:
        block = (rows if height == WHOLE else height, columns if width == WHOLE else width)
        is_usable = height and width and (width % RUN == 0 or width == columns)
        if is_usable and tuple(map(count_blocks, matrix, block)) == grid:
            return block
    blocks = " or ".join(
        f"{height} rows and {width} columns".replace(str(WHOLE), "all") for height, width in named
    )
    raise ValueError(
        f"{scales.key} is {scales}, which does not cut {weight.name}, of shape "
        f"{list(weight.shape)}, into blocks of {blocks or f'a multiple of {RUN} columns'}"
    )


def _grid_of(weight: Tensor, scales: Array, named: tuple[Block, ...]) -> tuple[int, ...]:
    """The shape of the scales, with two axes for each matrix."""
    stack, shape = weight.shape[:-2], scales.shape
    if math.prod(shape) == 1:
        return (1, 1)
    own = shape[len(stack) :]
    if len(own) == 4 and own[1] == own[3] == 1:  # ModelOpt keeps the axes that it reduced over
        own = own[::2]
    # transformers 5.17 drops the axes of length 1 when it saves each expert's scales apart.
    grids = (tuple(map(count_blocks, weight.shape[-2:], block)) for block in named)
    own = next((grid for grid in grids if grid in ((*own, 1), (1, *own))), own)
    is_known = len(own) == 2 or own in ((), (1,), (weight.shape[-2],))
    if shape[: len(stack)] != stack or not is_known:
        raise ValueError(
            f"{scales.key} is {scales}; expected a scale for each block or row of {weight.name}, "
            f"which has shape {list(weight.shape)}"
        )
    return (*stack, *(*own, 1, 1)[:2])


def _quantised(
    name: str, codes: Array, scales: Array, form: Format, named: tuple[Block, ...]
) -> Tensor:
    if form.is_transposed and len(codes.shape) > 2:  # its last two axes are blocks and their bytes
        codes = codes.reshape(*codes.shape[:-2], math.prod(codes.shape[-2:]))
    if len(codes.shape) not in (2, 3) or 0 in codes.shape:
        raise ValueError(f"{codes.key} is {codes}; expected a matrix of codes, or a stack of them")
    if "float" not in scales.dtype and scales.type != "U8":
        raise ValueError(f"{scales.key} is {scales}; expected a float type, or e8m0's bytes")
    weight = Tensor(name, codes, scales)
    grid = _grid_of(weight, scales, named)
    block = _block_of(weight, scales, grid[-2:], named)
    return Tensor(name, codes, scales.reshape(*grid), block, form.is_transposed)


def _find_scales(key: str, arrays: dict[str, Array]) -> tuple[str, Array, Format] | None:
    """The weight's name, its scales, and the format that calls them so."""
    found = {}
    for form in formats.FORMATS:
        if key.endswith(form.codes):
            stem = key.removesuffix(form.codes)
            # The shards of an n-gram table may share one scale, which is named for the whole table.
            for own in (stem + form.scales, _SHARD.sub("", stem) + form.scales):
                if own in arrays:
                    found[own] = stem + form.weight, arrays[own], form
    if len(found) > 1:
        raise ValueError(f"{key} has more than one set of scales: {' and '.join(found)}")
    return next(iter(found.values()), None)


def _companions_of(weight: Tensor, arrays: dict[str, Array]) -> set[str]:
    """The keys of what is stored beside a weight and changes nothing. The rest is refused."""
    found = {weight.name + end: end for end in formats.REFUSED if weight.name + end in arrays}
    for key, end in found.items():
        if end != "_zero_point" or arrays[key].read().astype(float).any():
            raise ValueError(
                f"{key} gives its weight {formats.REFUSED[end]}, which Plait cannot read"
            )
    return set(found)


def pair_with_scales(arrays: dict[str, Array], quantisation: Quantisation) -> dict[str, Tensor]:
    """The files decide which weights are quantised, whatever the settings' lists of modules say."""
    tensors: dict[str, Tensor] = {}
    used: set[str] = set()
    for key, array in arrays.items():
        if array.type in _CODES and (found := _find_scales(key, arrays)):
            name, scales, form = found
            if name != key and name in arrays:
                raise ValueError(f"{name} is stored twice: under that name, and as {key}")
            tensors[name] = _quantised(name, array, scales, form, quantisation.blocks)
            used |= {key, scales.key, *_companions_of(tensors[name], arrays)}
    is_quantised = bool(tensors or quantisation.method)
    rest = {
        key: array
        for key, array in arrays.items()
        if key not in used and not (is_quantised and formats.PASSED_OVER.search(key))
    }
    for key, array in rest.items():
        if array.type.startswith(("F8", "F4")) and "scale" not in key.rpartition(".")[2]:
            why = "but it has no scales" if array.type in _CODES else "which Plait cannot read"
            raise ValueError(f"{key} is stored as {array.type}, {why}")
        if is_quantised and (scales_keys := {f"{key}_scale", f"{key}_scale_inv"} & rest.keys()):
            raise ValueError(
                f"{key} is stored as {array.type}, which takes no scales, but there is a "
                f"{min(scales_keys)}"
            )
    return tensors | {key: Tensor(key, array) for key, array in rest.items()}
