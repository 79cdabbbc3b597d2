"""Matmul on tensors."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._matmul import split_of
from plait._prepared import Prepared
from plait.torch._library import Results
from plait.torch._operator import Operator
from plait.torch._prepare import unwrap

# By plait_dtype's numbers.
_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)


def _describe(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: int, split_k: int) -> Results:
    return (a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=_DTYPES[out_dtype]),)


class _Gradient:
    """The gradients are products too, with the same promises and with gradients of their own."""

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        a, b, bias = inputs[:3]
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.dtype, ctx.bias_dtype = a.dtype, None if bias is None else bias.dtype

    def run(self, ctx: Any, gradient: Tensor) -> Results:
        a, b = ctx.saved_tensors
        wants_a, wants_b, wants_bias = ctx.needs_input_grad[:3]
        rows = gradient.shape[:-1].numel()
        flat = gradient.reshape(rows, gradient.shape[-1])
        grad_a = grad_b = grad_bias = None
        # An fp32 result's gradient is not rounded first: in fp16 it could overflow.
        if wants_a:
            grad_a = matmul(gradient, b.T.to(gradient.dtype)).to(ctx.dtype)
        if wants_b:
            grad_b = matmul(a.reshape(rows, a.shape[-1]).T.to(gradient.dtype), flat).to(ctx.dtype)
        if wants_bias:
            grad_bias = matmul(flat.new_ones(rows), flat, out_dtype=torch.float32)
            grad_bias = grad_bias.to(ctx.bias_dtype)
        return grad_a, grad_b, grad_bias, None, None


MATMUL = Operator(
    "matmul",
    "Tensor a, Tensor b, Tensor? bias, int out_dtype, int split_k",
    1,
    _describe,
    takes_out=True,
    gradient=_Gradient(),
)


def matmul(
    a: Tensor,
    b: Tensor | Prepared,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`plait.matmul` on tensors."""
    if out_dtype not in _DTYPES:
        raise TypeError(f"matmul: out_dtype is {out_dtype!r}; expected a's dtype or torch.float32")
    return MATMUL(a, unwrap(b), bias, _DTYPES.index(out_dtype), split_of(split_k), out)
