"""The collectives that run on Plait, on tensors as torch.distributed passes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._group import AUTOMATIC_PLAN, Group
from plait.torch import _operators
from plait.torch._operators.routes import DTYPES

_ops: Any = _operators


def can_take(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in DTYPES and x.is_cpu and x.layout == torch.strided


def _average(total: Tensor, group: Group) -> None:
    with torch.inference_mode():
        total.div_(group.size)


def all_reduce(x: Tensor, group: Group, is_average: bool) -> None:
    _ops.ALL_REDUCE.kernel(x, group._number, AUTOMATIC_PLAN, x)
    if is_average:
        _average(x, group)


def _run_flat(kernel: Any, out: Tensor, x: Tensor, *settings: Any) -> None:
    """torch takes any shapes of the right sizes, and lets either tensor be part of the other."""
    flat = x if x.dim() == 1 else x.reshape(-1)
    if x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr():
        flat = flat.detach().clone()
    if out.is_contiguous():
        kernel(flat, *settings, out if out.dim() == 1 else out.view(-1))
        return
    with torch.inference_mode():
        out.copy_(kernel(flat, *settings, out.new_empty(out.numel())).view(out.shape))


def all_gather(out: Tensor | Sequence[Tensor], x: Tensor, group: Group) -> None:
    if isinstance(out, Tensor):
        _run_flat(_ops.ALL_GATHER.kernel, out, x, group._number, AUTOMATIC_PLAN, -1)
        return
    with torch.inference_mode():
        stack = x.new_empty((len(out), x.numel()))
        all_gather(stack, x, group)
        for each, values in zip(out, stack, strict=True):
            each.copy_(values.view(each.shape))


def reduce_scatter(
    out: Tensor, x: Tensor | Sequence[Tensor], group: Group, is_average: bool
) -> None:
    if not isinstance(x, Tensor):
        x = torch.cat([each.detach().reshape(-1) for each in x])
    if x.numel() != out.numel() * group.size:
        raise ValueError(
            f"reduce_scatter: input has {x.numel()} values; expected {out.numel()} for each of "
            f"{group.size} ranks"
        )
    _run_flat(_ops.REDUCE_SCATTER.kernel, out, x, group._number, AUTOMATIC_PLAN)
    if is_average:
        _average(out, group)
