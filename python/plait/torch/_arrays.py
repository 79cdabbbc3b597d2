"""What `_operators` needs in order to run on tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plait import _arguments, _group
from plait._group import Function
from plait._prepared import is_in_panels
from plait.torch._dispatch import Operator as define
from plait.torch._prepare import unwrap
from plait.torch._private import autocast_dtype
from plait.torch._routes import DTYPES

__all__ = [
    "code_of",
    "constant",
    "counted",
    "define",
    "factors",
    "looks_packed",
    "total_of",
    "unwrap",
]


def counted(function: Function) -> Function:
    return _group.counted(function, torch.compiler.is_dynamo_compiling)


def total_of(total_rows: int | None) -> int:
    if total_rows is None:
        return -1
    return total_rows if isinstance(total_rows, torch.SymInt) else _arguments.total_of(total_rows)


def code_of(out_dtype: Any) -> int:
    if out_dtype not in DTYPES:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected one of {DTYPES[1:]}")
    return DTYPES.index(out_dtype)


def looks_packed(b: Any) -> bool:
    return isinstance(b, Tensor) and is_in_panels(b.shape)


def constant(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def autocast(*operands: Any) -> tuple[Any, ...]:
    """Casts a and b as autocast does for torch's products. The bias is added in fp32."""
    a, b, bias = operands
    if not isinstance(a, Tensor) or (dtype := autocast_dtype(a.device.type)) is None:
        return operands
    a, b = (factor.to(dtype) if factor.dtype in DTYPES else factor for factor in (a, b))
    return a, b, bias.float() if getattr(bias, "dtype", None) in DTYPES[2:] else bias


def factors(a: Any, b: Any, bias: Any, out_dtype: Any, out: Any) -> tuple[Any, ...]:
    """A product's a, b and bias, and the number of its `out_dtype`.

    Autocast settles types that differ. A product of one type keeps that type and its bits.
    """
    if not isinstance(b, Tensor):
        b = unwrap(b)
    elif is_in_panels(b.shape):
        raise ValueError(f"b has shape {list(b.shape)}; expected a matrix [K, N]")
    if out is None and isinstance(a, Tensor) and isinstance(b, Tensor):
        dtype = a.dtype
        if b.dtype != dtype or getattr(bias, "dtype", dtype) not in (dtype, torch.float32):
            a, b, bias = autocast(a, b, bias)
    if out_dtype in DTYPES:
        return a, b, bias, DTYPES.index(out_dtype)
    if out_dtype != getattr(a, "dtype", None):
        raise TypeError(f"out_dtype is {out_dtype!r}; expected a's dtype or torch.float32")
    return a, b, bias, 0
