"""Runs a module's own forward with Plait's operators in place of those that follow the batch.

Routers, compressors and indexers are small, and change with each version of transformers. So their
code stays theirs, and only its sums, products, activations and ties are ours.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from plait.torch import _private
from plait.torch._operators import activation, linear, matmul
from plait.torch._operators.routes import DTYPES


def is_ours(x: Any) -> bool:
    """Whether the CPU's kernels take it. Subclasses bring their own operators."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype in DTYPES


# Each takes the arguments of torch's function, and returns None for those that it leaves to torch.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return linear(x, weight, bias) if is_ours(weight) and weight.dim() == 2 else None


def _matmul(a: Tensor, b: Tensor, **others: Any) -> Tensor | None:
    is_product = not others and is_ours(b) and a.dtype == b.dtype and b.dim() > 1
    return matmul(a, b) if is_product else None


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    is_along_one_axis = not others and isinstance(dim, int) and x.dim() > 0
    return ordered_sum(x, dim, keepdim) if is_along_one_axis else None


def ordered_sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    dim %= x.dim()
    before, count, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    if after:
        total = matmul(x.new_ones(count), x.reshape(math.prod(before), count, math.prod(after)))
    else:
        total = matmul(x, x.new_ones(count, 1))
    return total.view((*before, 1, *after) if keepdim else (*before, *after))


def _softmax(x: Tensor, dim: Any = None, dtype: Any = None, **_: Any) -> Tensor | None:
    if not isinstance(dim, int) or dtype not in DTYPES or x.dim() == 0 or x.numel() == 0:
        return None
    terms = activation(x.float() - x.detach().amax(dim, keepdim=True), "exp")
    return (terms / ordered_sum(terms, dim, keepdim=True)).to(dtype or x.dtype)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, **others: Any) -> Any:
    """Ties go to the lowest index."""
    if "out" in others or x.dim() == 0 or k > x.shape[dim]:
        return None
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _activation(name: str, **defaults: Any) -> Callable[..., Tensor | None]:
    def apply(x: Tensor, *others: Any, **options: Any) -> Tensor | None:
        is_usual = options == defaults or (not options and name != "gelu_tanh")
        return activation(x, name) if is_usual and not others else None

    return apply


_REPLACEMENTS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.silu: _activation("silu", inplace=False),
    functional.gelu: _activation("gelu_tanh", approximate="tanh"),
    functional.softplus: _activation("softplus"),
    functional.softmax: _softmax,
    Tensor.__matmul__: _matmul,
    **{
        getattr(owner, name): replacement
        for owner in (torch, Tensor)
        for name, replacement in {
            "matmul": _matmul,
            "sum": _sum,
            "softmax": _softmax,
            "topk": _topk,
            "sigmoid": _activation("sigmoid"),
            "exp": _activation("exp"),
        }.items()
    },
}


class SameBits(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(function)
        if replacement is not None and args and is_ours(args[0]):
            # Under autocast, torch's functions also choose their results' types.
            is_cast = _private.autocast_dtype("cpu") is not None
            if not is_cast and (result := replacement(*args, **kwargs)) is not None:
                return result
        return function(*args, **kwargs)


def outside_modes(forward: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """Makes a forward of ours one step to `SameBits`, which would slow each of its own."""

    @functools.wraps(forward)
    def step(self: Any, x: Tensor) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or not has_torch_function_unary(x)
            or type(x) is not Tensor
        ):
            return forward(self, x)
        result: Tensor = handle_torch_function(forward, (x,), self, x)
        return result

    return step
