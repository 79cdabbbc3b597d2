"""The plain definitions of the operators inside a sublayer. `_plain` says what they are for."""

from __future__ import annotations

import torch
from torch import Tensor

from plait._prepared import unpack
from plait.torch._plain import epilogue, wide

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _block_length(size: int, count: int) -> int:
    if count <= 1:
        return size
    power = 1 << ((size - 1) // count).bit_length()
    return power if -(-size // power) == count else size // count


def widen(
    weight: Tensor, scales: Tensor | None, block: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """The values of one matrix, or of a stack of them. A size of 0 follows from the shapes."""
    if scales is None:
        return weight.to(dtype)
    if weight.is_floating_point():
        values = weight.to(dtype)
    else:
        table = torch.tensor(
            [*_E2M1, *(-value for value in _E2M1)], dtype=dtype, device=weight.device
        )
        values = table[torch.stack([weight & 15, weight >> 4 & 15], -1).flatten(-2).int()]
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    factors = scales.to(dtype).reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
    for axis, given in zip((-2, -1), block, strict=True):
        size, count = int(values.shape[axis]), int(factors.shape[axis])
        length = max(given or _block_length(size, count), 1)
        factors = factors.index_select(axis, torch.arange(size, device=weight.device) // length)
    return values * factors


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    block_rows: int = 0,
    block_columns: int = 0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rows = wide(x)
    matrix = widen(unpack(weight), scales, (block_rows, block_columns), rows.dtype)
    return epilogue(rows @ matrix.T, bias, out_dtype or x.dtype)


def grouped_linear(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    block_rows: int = 0,
    block_columns: int = 0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Every expert takes every row, so that no shape depends on a value."""
    total = wide(x).new_zeros((*experts.shape, weights.shape[1]))
    for expert in range(0 if x.is_meta else weights.shape[0]):
        is_own = (experts == expert).unsqueeze(-1)
        own = (None if each is None else each[expert] for each in (bias, scales))
        rows = torch.where(is_own, wide(x), 0)
        product = linear(rows, weights[expert], *own, block_rows, block_columns)  # type: ignore[call-arg]
        total = torch.where(is_own, product, total)
    return total.to(out_dtype or x.dtype)
