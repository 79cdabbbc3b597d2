"""The front end for torch's tensors."""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from plait import _group
from plait._arguments import total_of
from plait._frontend import Call, Frontend
from plait._group import AUTOMATIC_PLAN, Function, Group
from plait._prepared import PackedWeight, Prepared
from plait.torch._operators import packed
from plait.torch._operators.dispatch import Operator
from plait.torch._operators.library import FRONTEND
from plait.torch._operators.prepare import tensor_of
from plait.torch._operators.routes import COUNTERS, DTYPES
from plait.torch._private import autocast_dtype, increment_versions, is_observed

# The plain collectives, and the defaults of their arguments after the plan.
_QUICK = {"all_reduce": (), "reduce_scatter": (), "all_gather": (total_of(None),)}


def counted(function: Function) -> Function:
    return _group.counted(function, is_dynamo_compiling)


def _with_quick_route(method: Call, kernel: Call, settings: tuple[Any, ...]) -> Call:
    """A plain collective's usual call then takes one frame of Python in place of five, which would
    be a third of a small one's time.
    """

    @functools.wraps(method)
    def call(self: Frontend, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or kwargs
            or len(args) != 2
            or type(args[1]) is not Group
            or COUNTERS
            or is_observed()
            or not FRONTEND.are_ordinary(args, out, is_grad_enabled(), False)
        ):
            return method(self, *args, out=out, **kwargs)
        result = kernel(args[0], args[1]._number, *settings, out)
        if out is not None:
            increment_versions((out,))
        return result

    return call


def _constant(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def autocast(*operands: Any) -> tuple[Any, ...]:
    """Casts a and b as autocast does for torch's products. The bias is added in fp32."""
    a, b, bias = operands
    if not isinstance(a, Tensor) or (dtype := autocast_dtype(a.device.type)) is None:
        return operands
    a, b = (factor.to(dtype) if factor.dtype in DTYPES else factor for factor in (a, b))
    return a, b, bias.float() if getattr(bias, "dtype", None) in DTYPES[2:] else bias


class TensorFrontend(Frontend):
    calls: dict[str, Any]

    def __reduce__(self) -> str:
        return "TENSORS"

    def _unwrap(self, fn: Any) -> Any:
        return fn._matrix_of(tensor_of(fn)) if isinstance(fn, Prepared) else fn

    def _choose_product(self, name: str, weights: Any) -> tuple[Call, Any]:
        """Only a `Prepared` leads to an operator on panels, so no tensor is taken for them."""
        operator = self.calls[name]
        if not isinstance(weights, Prepared):
            return operator, weights
        if isinstance(weights, PackedWeight) and "linear" in name:
            return functools.partial(packed.call, name, operator), weights
        if isinstance(weights, PackedWeight) or not (weights._is_in_panels and operator.on_panels):
            return operator, self._unwrap(weights)
        return operator.on_panels, tensor_of(weights)

    def _factors(self, a: Any, b: Any, bias: Any, out_dtype: Any, out: Any) -> tuple[Any, ...]:
        """Autocast settles types that differ. A product of one type keeps its type and its bits."""
        if out is None and isinstance(a, Tensor) and isinstance(b, Tensor):
            dtype = a.dtype
            if b.dtype != dtype or getattr(bias, "dtype", dtype) not in (dtype, torch.float32):
                a, b, bias = autocast(a, b, bias)
        if out_dtype in DTYPES:
            return a, b, bias, DTYPES.index(out_dtype)
        if out_dtype != getattr(a, "dtype", None):
            raise TypeError(f"out_dtype is {out_dtype!r}; expected a's dtype or torch.float32")
        return a, b, bias, 0

    def _code_of(self, out_dtype: Any) -> int:
        if out_dtype not in DTYPES:
            raise TypeError(f"out_dtype is {out_dtype!r}; expected one of {DTYPES[1:]}")
        return DTYPES.index(out_dtype)

    def _weights(self, weight: Any, bias: Any, scales: Any) -> tuple[Any, Any, Any]:
        """No gradient reaches a quantised weight, or its scales."""
        if scales is None:
            return weight, bias, None
        return _constant(weight), bias, _constant(scales)

    def _total_of(self, total_rows: int | None) -> int:
        return total_rows if isinstance(total_rows, torch.SymInt) else total_of(total_rows)

    def _collective(self, method: Call) -> Call:
        name, method = method.__name__, counted(method)
        if name not in _QUICK:
            return method
        return _with_quick_route(method, self.calls[name].native, (AUTOMATIC_PLAN, *_QUICK[name]))


TENSORS = TensorFrontend(Operator)
OPERATORS = TENSORS.calls
