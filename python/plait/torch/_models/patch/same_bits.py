"""Replaces the torch operators whose rounding depends on the batch size or on the CPU.

Routers, compressors and indexers are small, and change with each version of transformers. So their
code stays theirs, and runs under `SameBits`, which makes its sums, products and ties ours.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from plait.torch import _private
from plait.torch._operators import activation, linear, matmul, rms_norm
from plait.torch._operators.routes import DTYPES


def is_ours(x: Any) -> bool:
    """Whether the CPU's kernels take it. Subclasses bring their own operators."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype in DTYPES


# Each takes the arguments of torch's function, and returns None for those that it leaves to torch.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return linear(x, weight, bias) if is_ours(weight) and weight.dim() == 2 else None


def _matmul(a: Tensor, b: Any = None, **others: Any) -> Tensor | None:
    is_product = not others and is_ours(b) and a.dtype == b.dtype and b.dim() > 0
    if is_product and b.dim() == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    return matmul(a, b) if is_product else None


def _einsum(equation: str, *operands: Any) -> Tensor | None:
    """Of two operands, as one product. Each has all its axes named, with no letter twice."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    left, _, right = given.partition(",")
    if not (arrow and len(operands) == 2 and all(map(is_ours, operands))):
        return None
    a, b = operands
    sizes = dict(zip(left + right, (*a.shape, *b.shape), strict=False))
    shapes = [tuple(sizes.get(letter) for letter in letters) for letters in (left, right)]
    summed = [letter for letter in left if letter in right and letter not in wanted]
    batch = [letter for letter in left if letter in right and letter in wanted]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    if (
        shapes != [a.shape, b.shape]
        or any(len(set(letters)) != len(letters) for letters in (left, right))
        or sorted(batch + rows + columns) != sorted(wanted)
        or a.dtype != b.dtype
    ):
        return None

    def as_matrices(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
        order = [letters.index(letter) for group in groups for letter in group]
        return x.permute(order).reshape([math.prod(map(sizes.get, group)) for group in groups])  # type: ignore[arg-type]

    product = matmul(
        as_matrices(a, left, batch, rows, summed), as_matrices(b, right, batch, summed, columns)
    )
    kept = batch + rows + columns
    return product.view([sizes[letter] for letter in kept]).permute([*map(kept.index, wanted)])


def _sum(
    x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **others: Any
) -> Tensor | None:
    axes = [dim] if isinstance(dim, int) else dim or range(x.dim())  # none stands for all
    if others or dtype not in DTYPES or not all(-x.dim() <= axis < x.dim() for axis in axes):
        return None
    total = x.to(dtype or x.dtype) if len(axes) == 1 else x.float()
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        total = ordered_sum(total, axis, keepdim)
    return total.to(dtype or x.dtype)


def _mean(x: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Tensor | None:
    total = _sum(x.float(), *args, **kwargs) if dtype in DTYPES and x.numel() > 0 else None
    return None if total is None else (total / (x.numel() // total.numel())).to(dtype or x.dtype)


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


def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor | None:
    if tuple(normalized_shape) != x.shape[-1:] or not (weight is None or is_ours(weight)):
        return None
    wide = x.float()
    out = rms_norm(wide - ordered_sum(wide, -1, keepdim=True) / x.shape[-1], weight, eps=eps)
    return (out if bias is None else out + bias).to(x.dtype)


def through_float64(name: str, x: Tensor, *others: Any, **options: Any) -> Tensor | None:
    """torch's fp32 functions differ between CPUs in the last bit. Rounded float64 ones do not.

    For a square root that is certain. For the others, about one value in 10⁹ could still differ.
    """
    return None if others or options else getattr(x.double(), name)().to(x.dtype)


def _power(x: Tensor, exponent: Any = None, **others: Any) -> Tensor | None:
    if others or isinstance(exponent, Tensor) or exponent not in (2, 0.5, -0.5):
        return None
    return x * x if exponent == 2 else through_float64("sqrt" if exponent > 0 else "rsqrt", x)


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
    functional.layer_norm: _layer_norm,
    torch.einsum: _einsum,
    Tensor.__matmul__: _matmul,
    Tensor.__pow__: _power,
    **{
        getattr(owner, name): replacement
        for owner in (torch, Tensor)
        for name, replacement in {
            **dict.fromkeys(("matmul", "bmm", "mm"), _matmul),
            **{
                name: functools.partial(through_float64, name)
                for name in ("sqrt", "rsqrt", "cos", "sin", "log", "tanh")
            },
            "pow": _power,
            "square": functools.partial(_power, exponent=2),
            "sum": _sum,
            "mean": _mean,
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
        if replacement is not None and args and (function is torch.einsum or is_ours(args[0])):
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
