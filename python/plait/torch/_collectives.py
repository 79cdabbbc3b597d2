"""The collectives on tensors. Their namesakes in `plait` describe them."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plait import _group
from plait._collectives import place_of, total_of
from plait._group import Function, Group, Plan
from plait._prepared import Prepared
from plait.torch import _collective_ops as ops
from plait.torch._matmul import code_of, operands_of


def counted(function: Function) -> Function:
    return _group.counted(function, torch.compiler.is_dynamo_compiling)


def _total_of(total_rows: int | None) -> int:
    return total_rows if isinstance(total_rows, torch.SymInt) else total_of(total_rows)


@counted
def all_reduce(
    x: Tensor, group: Group, *, out: Tensor | None = None, plan: Plan | None = None
) -> Tensor:
    """`plait.all_reduce` on tensors."""
    return ops.ALL_REDUCE(x, *place_of(group, plan), out)


@counted
def reduce_scatter(
    x: Tensor, group: Group, *, out: Tensor | None = None, plan: Plan | None = None
) -> Tensor:
    """`plait.reduce_scatter` on tensors."""
    return ops.REDUCE_SCATTER(x, *place_of(group, plan), out)


@counted
def all_gather(
    x: Tensor,
    group: Group,
    *,
    total_rows: int | None = None,
    out: Tensor | None = None,
    plan: Plan | None = None,
) -> Tensor:
    """`plait.all_gather` on tensors."""
    return ops.ALL_GATHER(x, *place_of(group, plan), _total_of(total_rows), out)


@counted
def matmul_all_reduce(
    a: Tensor,
    b: Tensor | Prepared,
    group: Group,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    plan: Plan | None = None,
) -> Tensor:
    """`plait.matmul_all_reduce` on tensors."""
    place = place_of(group, plan)
    return ops.MATMUL_ALL_REDUCE(*operands_of(a, b, bias, out), *place, code_of(out_dtype), out)


@counted
def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor | Prepared,
    group: Group,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    plan: Plan | None = None,
) -> Tensor:
    """`plait.matmul_reduce_scatter` on tensors."""
    place = place_of(group, plan)
    return ops.MATMUL_REDUCE_SCATTER(*operands_of(a, b, bias, out), *place, code_of(out_dtype), out)


@counted
def all_gather_matmul(
    a: Tensor,
    b: Tensor | Prepared,
    group: Group,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    total_rows: int | None = None,
    return_gathered: bool = False,
    plan: Plan | None = None,
) -> Any:
    """`plait.all_gather_matmul` on tensors."""
    settings = (
        *place_of(group, plan),
        code_of(out_dtype),
        _total_of(total_rows),
        bool(return_gathered),
    )
    product, gathered = ops.ALL_GATHER_MATMUL(*operands_of(a, b, bias, out), *settings, out)
    return (product, gathered) if return_gathered else product
