"""What `_operators` needs in order to run on tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from plait import _arguments, _group
from plait._group import AUTOMATIC_PLAN, Function, Group
from plait._prepared import is_in_panels
from plait.torch._operators.dispatch import Operator as define
from plait.torch._operators.library import FRONTEND
from plait.torch._operators.prepare import unwrap
from plait.torch._operators.routes import COUNTERS, DTYPES
from plait.torch._private import autocast_dtype, increment_versions, is_observed

__all__ = [
    "code_of",
    "constant",
    "counted",
    "define",
    "factors",
    "looks_packed",
    "quick",
    "total_of",
    "unwrap",
]


def counted(function: Function) -> Function:
    return _group.counted(function, is_dynamo_compiling)


def quick(operator: Any, *defaults: int) -> Callable[[Function], Function]:
    """`counted`, for a plain collective. Its usual call takes one frame of Python in place of five,
    which would be a third of a small one's time. `defaults` are the arguments after the plan.
    """
    kernel, settings = operator.native, (AUTOMATIC_PLAN, *defaults)

    def decorate(function: Function) -> Function:
        general = counted(function)

        @functools.wraps(function)
        def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            if (
                is_dynamo_compiling()
                or kwargs
                or len(args) != 2
                or type(args[1]) is not Group
                or COUNTERS
                or is_observed()
                or not FRONTEND.are_ordinary((args[0], out), is_grad_enabled(), False)
            ):
                return general(*args, out=out, **kwargs)
            result = kernel(args[0], args[1]._number, *settings, out)
            if out is not None:
                increment_versions((out,))
            return result

        return cast(Function, call)

    return decorate


def total_of(total_rows: int | None) -> int:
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
