"""Matmul on tensors."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._matmul import split_of
from plait._prepared import Prepared
from plait.torch._library import Results, require_axes, require_shape
from plait.torch._operator import Operator
from plait.torch._prepare import unwrap

# By plait_dtype's numbers.
DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)


def empty_product(
    a: Tensor, b: Tensor, bias: Tensor | None, shape: Sequence[int], out_dtype: int
) -> Tensor:
    """`shape` is a's, or what a collective makes of it."""
    require_axes("a", a, 1)
    require_axes("b", b, 2)
    require_shape("b", b, (a.shape[-1], b.shape[-1]))
    require_shape("bias", bias, b.shape[-1:])
    if b.dtype != a.dtype:
        raise TypeError(f"b has dtype {b.dtype}; expected a's, which is {a.dtype}")
    return a.new_empty((*shape[:-1], b.shape[-1]), dtype=DTYPES[out_dtype])


def _describe(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: int, split_k: int) -> Results:
    return (empty_product(a, b, bias, a.shape, out_dtype),)


def code_of(out_dtype: torch.dtype | None) -> int:
    if out_dtype not in DTYPES:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected a's dtype or torch.float32")
    return DTYPES.index(out_dtype)


def autocast(*operands: Any) -> tuple[Any, ...]:
    """Casts a and b as autocast does for torch's products. The bias is added in fp32."""
    a, b, bias = operands
    is_placed = isinstance(a, Tensor) and (a.is_cpu or a.is_cuda)
    if not is_placed or not torch.is_autocast_enabled(a.device.type):
        return operands
    dtype = torch.get_autocast_dtype(a.device.type)
    a, b = (factor.to(dtype) if factor.dtype in DTYPES else factor for factor in (a, b))
    return a, b, bias.float() if getattr(bias, "dtype", None) in DTYPES[2:] else bias


def operands_of(a: Any, b: Any, bias: Any, out: Tensor | None) -> tuple[Any, ...]:
    """Autocast settles types that differ. A product of one type keeps that type and its bits."""
    b = unwrap(b)
    if out is None and isinstance(a, Tensor) and isinstance(b, Tensor):
        dtype = a.dtype
        if b.dtype != dtype or getattr(bias, "dtype", dtype) not in (dtype, torch.float32):
            return autocast(a, b, bias)
    return a, b, bias


class Factors:
    """What a product's backward pass has: `a` if b wants a gradient, and `b` if a does.

    The gradients are products too, with the same promises. An fp32 result's gradient is not rounded
    before it is multiplied: in fp16 it could overflow.
    """

    @staticmethod
    def keep(ctx: Any, inputs: Sequence[Any]) -> None:
        a, b, bias = inputs[:3]
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.a_shape, ctx.dtype = a.shape, a.dtype
        ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None

    def __init__(self, ctx: Any) -> None:
        self.a, self.b = ctx.saved_tensors
        self.a_shape, self.dtype, self._bias_dtype = ctx.a_shape, ctx.dtype, ctx.bias_dtype

    def gradients(self, gradient: Tensor) -> Results:
        grad_a = None
        if self.b is not None:
            grad_a = matmul(gradient, self.b.T.to(gradient.dtype)).to(self.dtype)
        return grad_a, self.grad_b(self.a, gradient), self.grad_bias(gradient)

    def grad_b(self, a: Tensor | None, gradient: Tensor) -> Tensor | None:
        if a is None:
            return None
        return matmul(_rows(a).T.to(gradient.dtype), _rows(gradient)).to(self.dtype)

    def grad_bias(self, gradient: Tensor) -> Tensor | None:
        if self._bias_dtype is None:
            return None
        rows = _rows(gradient)
        total = matmul(rows.new_ones(rows.shape[0]), rows, out_dtype=torch.float32)
        return total.to(self._bias_dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class _Gradient:
    def keep(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        Factors.keep(ctx, inputs)

    def run(self, ctx: Any, gradient: Tensor) -> Results:
        return *Factors(ctx).gradients(gradient), None, None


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
    return MATMUL(*operands_of(a, b, bias, out), code_of(out_dtype), split_of(split_k), out)
