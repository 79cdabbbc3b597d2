"""The collectives' schemas, the shapes of their results, and their gradients.

An all-reduce's result is one value that every rank holds, and so is its gradient: each rank
computes the same loss from it, which counts once. A gather's result feeds different work on each
rank, so its gradients add up. Every rank gets the whole gradient of a fused reduction's bias.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._collectives import AUTOMATIC_PLAN
from plait._group import OPEN_GROUPS
from plait.torch._between_hosts import routed
from plait.torch._library import FRONTEND, Results
from plait.torch._matmul import Factors, empty_product, matmul
from plait.torch._operator import Operator


def _scattered(x: Tensor, group: int) -> tuple[int, ...]:
    ranks = OPEN_GROUPS[group]
    return ((x.shape[0] + ranks.size - 1 - ranks.rank) // ranks.size, *x.shape[1:])


def _gathered(x: Tensor, group: int, total_rows: int) -> tuple[int, ...]:
    return (x.shape[0] * OPEN_GROUPS[group].size if total_rows < 0 else total_rows, *x.shape[1:])


def _gathered_product(
    a: Tensor,
    b: Tensor,
    bias: Any,
    group: int,
    plan: Any,
    out_dtype: int,
    total_rows: int,
    both: bool,
) -> Results:
    shape = _gathered(a, group, total_rows)
    return empty_product(a, b, bias, shape, out_dtype), a.new_empty(shape) if both else None


class _Plain:
    """`back` takes the result's gradient, the group, and the rows of x."""

    def __init__(self, back: Callable[[Tensor, int, int], Tensor]) -> None:
        self._back = back

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.group, ctx.shape, ctx.others = inputs[1], inputs[0].shape, len(inputs) - 1

    def run(self, ctx: Any, gradient: Tensor) -> Results:
        rows = ctx.shape[0] if ctx.shape else 0
        return self._back(gradient, ctx.group, rows), *[None] * ctx.others


class _Fused:
    """`back` takes the factors, the group and the results' gradients, and returns the inputs'."""

    def __init__(self, back: Callable[..., Results]) -> None:
        self._back = back

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        Factors.keep(ctx, inputs)
        ctx.group, ctx.others = inputs[3], len(inputs) - 3

    def run(self, ctx: Any, *gradients: Tensor) -> Results:
        return *self._back(Factors(ctx), ctx.group, *gradients), *[None] * ctx.others


def _all_reduce_back(factors: Factors, group: int, gradient: Tensor) -> Results:
    return factors.gradients(gradient)


def _reduce_scatter_back(factors: Factors, group: int, gradient: Tensor) -> Results:
    rows = factors.a_shape[0]
    if factors.b is None:
        return factors.gradients(ALL_GATHER(gradient, group, AUTOMATIC_PLAN, rows, None))
    grad_a, whole = ALL_GATHER_MATMUL(
        gradient, factors.b.T.to(gradient.dtype), None, group, AUTOMATIC_PLAN, 0, rows, True, None
    )
    return grad_a.to(factors.dtype), factors.grad_b(factors.a, whole), factors.grad_bias(whole)


def _all_gather_back(
    factors: Factors, group: int, gradient: Tensor, grad_gathered: Tensor
) -> Results:
    grad_a = gathered = None
    if factors.b is not None:
        weights = factors.b.T.to(gradient.dtype)
        if grad_gathered is None or grad_gathered.dim() == 1:  # it was not returned
            grad_a = MATMUL_REDUCE_SCATTER(gradient, weights, None, group, AUTOMATIC_PLAN, 0, None)
        else:
            whole = matmul(gradient, weights, out_dtype=torch.float32) + grad_gathered
            grad_a = REDUCE_SCATTER(whole, group, AUTOMATIC_PLAN, None)
        grad_a = grad_a.to(factors.dtype)
    if factors.a is not None:
        # Gathered again, as keeping it would undo the saving of sharing it out.
        gathered = ALL_GATHER(factors.a, group, AUTOMATIC_PLAN, gradient.shape[0], None)
    return grad_a, factors.grad_b(gathered, gradient), factors.grad_bias(gradient)


def _shared_back(factors: Factors, group: int, gradient: Tensor) -> Results:
    grad_a = None
    if factors.b is not None:
        grad_a = MATMUL_ALL_REDUCE(gradient, factors.b.T, None, group, AUTOMATIC_PLAN, 0, None)
    return grad_a, factors.grad_b(factors.a, gradient), factors.grad_bias(gradient)


def _collective(name: str, schema: str, results: int, describe: Any, gradient: Any) -> Operator:
    return Operator(
        name,
        schema,
        results,
        describe,
        takes_out=True,
        kernel=routed(name),
        gradient=gradient,
        is_ordered=True,
    )


_PLAIN = "Tensor x, int group, int[] plan"
_FUSED = "Tensor a, Tensor b, Tensor? bias, int group, int[] plan, int out_dtype"

ALL_REDUCE = _collective(
    "all_reduce", _PLAIN, 1, lambda x, *_: (x.new_empty(x.shape),), _Plain(lambda g, *_: g)
)
REDUCE_SCATTER = _collective(
    "reduce_scatter",
    _PLAIN,
    1,
    lambda x, group, plan: (x.new_empty(_scattered(x, group)),),
    _Plain(lambda g, group, rows: ALL_GATHER(g, group, AUTOMATIC_PLAN, rows, None)),
)
ALL_GATHER: Operator = _collective(
    "all_gather",
    f"{_PLAIN}, SymInt total_rows",
    1,
    lambda x, group, plan, total_rows: (x.new_empty(_gathered(x, group, total_rows)),),
    _Plain(lambda g, group, rows: REDUCE_SCATTER(g, group, AUTOMATIC_PLAN, None)),
)
MATMUL_ALL_REDUCE = _collective(
    "matmul_all_reduce",
    _FUSED,
    1,
    lambda a, b, bias, group, plan, out_dtype: (empty_product(a, b, bias, a.shape, out_dtype),),
    _Fused(_all_reduce_back),
)
MATMUL_REDUCE_SCATTER = _collective(
    "matmul_reduce_scatter",
    _FUSED,
    1,
    lambda a, b, bias, group, plan, out_dtype: (
        empty_product(a, b, bias, _scattered(a, group), out_dtype),
    ),
    _Fused(_reduce_scatter_back),
)
ALL_GATHER_MATMUL = _collective(
    "all_gather_matmul",
    f"{_FUSED}, SymInt total_rows, bool return_gathered",
    2,
    _gathered_product,
    _Fused(_all_gather_back),
)
# A plain product of an `a` that every rank holds, whose gradient is therefore the sum of theirs.
MATMUL_OF_SHARED = Operator(
    "_matmul_of_shared",
    "Tensor a, Tensor b, Tensor? bias, int group",
    1,
    lambda a, b, bias, group: (empty_product(a, b, bias, a.shape, 0),),
    kernel=lambda a, b, bias, group: FRONTEND.matmul(a, b, bias, 0, 0, None),
    gradient=_Fused(_shared_back),
)
