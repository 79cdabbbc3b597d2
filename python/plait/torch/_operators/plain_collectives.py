"""The collectives' plain definitions. Bytes travel through host memory, and torch adds them up.

A tensor is either each rank's own, or one value that every rank holds, whose gradient counts once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait._group import AUTOMATIC_PLAN, OPEN_GROUPS
from plait.torch._operators.plain import epilogue, matmul, product, wide
from plait.torch._operators.plain_layers import linear

_Map = Callable[[Tensor], Tensor]


class _LinearMap(torch.autograd.Function):
    """Applies `run`, whose transpose is `back`. That gives every derivative, in either mode."""

    @staticmethod
    def forward(x: Tensor, run: _Map, back: _Map) -> Tensor:
        return run(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.run, ctx.back = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _LinearMap.apply(gradient, ctx.back, ctx.run), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        return _LinearMap.apply(tangent, ctx.run, ctx.back)

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor, run: _Map, back: _Map) -> Any:
        return _LinearMap.apply(x.movedim(axes[0], -1), run, back), x.dim() - 1


def _apply(x: Tensor, run: _Map, back: _Map) -> Tensor:
    return run(x) if x.is_meta else _LinearMap.apply(x, run, back)


def tree_sum(pieces: Tensor) -> Tensor:
    """Over the first axis, in the order in which the kernels add ranks."""
    sums: list[Tensor] = list(wide(pieces))
    while len(sums) > 1:
        pairs = [left + right for left, right in zip(sums[::2], sums[1::2], strict=False)]
        sums = pairs + sums[2 * len(pairs) :]
    return sums[0]


def _gather(x: Tensor, group: int, rows: int) -> Tensor:
    if x.is_meta:
        return x.new_empty((rows, *x.shape[1:]))
    words = x.detach().cpu().flatten().contiguous()
    words = words.view(torch.float32) if x.dtype == torch.float64 else words
    words = words.view(*x.shape, 2 if x.dtype == torch.float64 else 1)
    whole: Tensor = torch.ops.plait.all_gather(words, group, AUTOMATIC_PLAN, rows)
    return whole.flatten().view(x.dtype).view(rows, *x.shape[1:]).to(x.device)


def _sum(x: Tensor, group: int) -> Tensor:
    pieces = x[None] if x.is_meta else _gather(x[None], group, OPEN_GROUPS[group].size)
    return tree_sum(pieces).to(x.dtype, copy=True)


def _scatter(x: Tensor, group: int) -> Tensor:
    ranks = OPEN_GROUPS[group]
    if x.is_meta:  # without comparing sizes, which may be symbols
        return x.new_empty(((x.shape[0] + ranks.size - 1 - ranks.rank) // ranks.size, *x.shape[1:]))
    return _sum(x, group)[ranks.share(x.shape[0])].clone()


def _rows_of(x: Tensor, name: str = "x", axes: int = 1) -> int:
    if x.dim() < axes:
        raise ValueError(f"{name} has shape {list(x.shape)}, so it has no rows to share out")
    return x.shape[0]


def shared(x: Tensor, group: int) -> Tensor:
    """A value that every rank holds, as each rank's own. The ranks' gradients add up."""
    return _apply(x, torch.clone, lambda gradient: _sum(gradient, group))


def all_reduce(x: Tensor, group: int) -> Tensor:
    return _apply(x, lambda own: _sum(own, group), torch.clone)


def reduce_scatter(x: Tensor, group: int) -> Tensor:
    rows = _rows_of(x)
    return _apply(x, lambda own: _scatter(own, group), lambda own: _gather(own, group, rows))


def all_gather(x: Tensor, group: int, total_rows: int) -> Tensor:
    equal_shares = _rows_of(x) * OPEN_GROUPS[group].size
    rows = equal_shares if total_rows < 0 else total_rows
    return _apply(x, lambda own: _gather(own, group, rows), lambda own: _scatter(own, group))


def matmul_all_reduce(
    a: Tensor, b: Tensor, bias: Tensor | None, group: int, out_dtype: torch.dtype | None
) -> Tensor:
    return epilogue(all_reduce(product(a, b), group), bias, out_dtype or a.dtype)


def _scatter_product(own: Tensor, bias: Tensor | None, group: int, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else shared(wide(bias), group)
    return epilogue(reduce_scatter(own, group), bias, dtype)


def matmul_reduce_scatter(
    a: Tensor, b: Tensor, bias: Tensor | None, group: int, out_dtype: torch.dtype | None
) -> Tensor:
    _rows_of(a, "a", 2)
    return _scatter_product(product(a, b), bias, group, out_dtype or a.dtype)


def linear_all_reduce(
    x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, group: int, **stored: Any
) -> Tensor:
    """`stored` has the weight, its scales and their layout."""
    return epilogue(all_reduce(linear(wide(x), **stored), group), bias, out_dtype or x.dtype)


def linear_reduce_scatter(
    x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, group: int, **stored: Any
) -> Tensor:
    _rows_of(x, "x", 2)
    return _scatter_product(linear(wide(x), **stored), bias, group, out_dtype or x.dtype)


def all_gather_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    group: int,
    out_dtype: torch.dtype | None,
    total_rows: int,
    return_gathered: bool,
) -> tuple[Tensor, Tensor | None]:
    _rows_of(a, "a", 2)
    gathered = all_gather(a, group, total_rows)
    return matmul(gathered, b, bias, out_dtype), gathered if return_gathered else None


def matmul_of_shared(a: Tensor, b: Tensor, bias: Tensor | None, group: int) -> Tensor:
    return matmul(shared(a, group), b, bias)
