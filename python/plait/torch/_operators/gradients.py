"""The gradients of the products and the collectives, which are products and collectives too.

An all-reduce's result is one value that every rank holds, and so is its gradient: each rank
computes the same loss from it, which counts once. A gather's result feeds different work on each
rank, so its gradients add up. Every rank gets the whole gradient of a fused reduction's bias.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._group import AUTOMATIC_PLAN
from plait._prepared import unpack
from plait._schema import Schema
from plait.torch._operators import matmul, plain_collectives
from plait.torch._operators.dispatch import Operator
from plait.torch._operators.frontend import OPERATORS
from plait.torch._operators.library import Results, or_none


class Factors:
    """What a product's backward pass has: `a` if b wants a gradient, and `b` if a does.

    An fp32 result's gradient is not rounded before it is multiplied: in fp16 it could overflow.
    """

    @staticmethod
    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        a, b, bias, ctx.group = inputs[:4]  # a plain matmul has no group, and never reads it
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.a_shape, ctx.b_shape, ctx.dtype = a.shape, b.shape, a.dtype
        ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None

    def __init__(self, ctx: Any) -> None:
        self.a, b = ctx.saved_tensors
        self.b = unpack(b) if b is not None and ctx.takes_panels else b
        self.a_shape, self.dtype, self.bias_dtype = ctx.a_shape, ctx.dtype, ctx.bias_dtype
        self.b_shape, self.is_batch = ctx.b_shape, len(ctx.b_shape) > 2 and not ctx.takes_panels

    def grad_a(self, gradient: Tensor) -> Tensor | None:
        if self.b is None:
            return None
        return matmul(gradient, self.b.T.to(gradient.dtype)).to(self.dtype)

    def grad_b(self, a: Tensor | None, gradient: Tensor) -> Tensor | None:
        if a is None:
            return None
        return matmul(_rows(a).T.to(gradient.dtype), _rows(gradient)).to(self.dtype)

    def grad_bias(self, gradient: Tensor) -> Tensor | None:
        if self.bias_dtype is None:
            return None
        rows = _rows(gradient)
        total = matmul(rows.new_ones(rows.shape[0]), rows, out_dtype=torch.float32)
        return total.to(self.bias_dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _own(shared: Any, group: int) -> Any:
    """Where a gradient is itself differentiated, a shared value's uses on all ranks must add up."""
    is_recorded = torch.is_grad_enabled() and shared is not None and shared.requires_grad
    return plain_collectives.shared(shared, group) if is_recorded else shared


def _exchange(name: str, operands: Sequence[Any], group: int, *settings: Any) -> Any:
    """Calls a collective. `settings` are the arguments that follow its plan."""
    return OPERATORS[name](*operands, group, AUTOMATIC_PLAN, *settings, None)


def _keep_rows(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, ctx.group = inputs[:2]
    ctx.rows = x.shape[0] if x.dim() else 0


def _matmul_back(ctx: Any, gradient: Tensor) -> Results:
    factors = Factors(ctx)
    if factors.is_batch:
        return *_batch_back(factors, gradient), factors.grad_bias(gradient)
    grad_b = factors.grad_b(factors.a, gradient)
    return factors.grad_a(gradient), grad_b, factors.grad_bias(gradient)


def _batch_back(factors: Factors, gradient: Tensor) -> Results:
    """A factor that items share gets the sum of their gradients."""
    is_vector = len(factors.a_shape) == 1
    rows = gradient.unsqueeze(-2) if is_vector else gradient

    def total(left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
        items = matmul(left.to(rows.dtype), right.to(rows.dtype), out_dtype=torch.float32)
        return items.sum_to_size(shape).to(factors.dtype)

    a, b = factors.a, factors.b
    return (
        None if b is None else total(rows, b.mT, factors.a_shape),
        None if a is None else total(torch.atleast_2d(a).mT, rows, factors.b_shape),
    )


def _all_reduce_back(ctx: Any, gradient: Tensor) -> Results:
    factors, own = Factors(ctx), _own(gradient, ctx.group)
    return factors.grad_a(own), factors.grad_b(factors.a, own), factors.grad_bias(gradient)


def _reduce_scatter_back(ctx: Any, gradient: Tensor) -> Results:
    factors, rows, grad_a = Factors(ctx), ctx.a_shape[0], None
    if factors.b is None:
        whole = _exchange("all_gather", [gradient], ctx.group, rows)
    else:
        operands = gradient, factors.b.T.to(gradient.dtype), None
        grad_a, whole = _exchange("all_gather_matmul", operands, ctx.group, 0, rows, True)
        grad_a = grad_a.to(factors.dtype)
    if factors.bias_dtype is not None and whole.requires_grad:  # once, and not on each rank
        grad_bias = _exchange("all_reduce", [factors.grad_bias(gradient)], ctx.group)
    else:
        grad_bias = factors.grad_bias(whole)
    return grad_a, factors.grad_b(factors.a, whole), grad_bias


def _all_gather_back(ctx: Any, gradient: Tensor, grad_gathered: Tensor) -> Results:
    factors, group, grad_a = Factors(ctx), ctx.group, None
    if factors.b is not None:
        weights = factors.b.T.to(gradient.dtype)
        if or_none(grad_gathered) is None:
            grad_a = _exchange("matmul_reduce_scatter", (gradient, weights, None), group, 0, 0)
        else:
            whole = matmul(gradient, weights, out_dtype=torch.float32) + grad_gathered
            grad_a = _exchange("reduce_scatter", [whole], group)
        grad_a = grad_a.to(factors.dtype)
    # Gathered again, as keeping it would undo the saving of sharing it out.
    a = (
        None
        if factors.a is None
        else _exchange("all_gather", [factors.a], group, gradient.shape[0])
    )
    return grad_a, factors.grad_b(a, gradient), factors.grad_bias(gradient)


def _shared_back(ctx: Any, gradient: Tensor) -> Results:
    factors, group, grad_a = Factors(ctx), ctx.group, None
    if factors.b is not None:
        grad_a = _exchange("matmul_all_reduce", (gradient, factors.b.T, None), group, 0, 0)
    return grad_a, factors.grad_b(_own(factors.a, group), gradient), factors.grad_bias(gradient)


def _keep_linear(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.layout, ctx.group = inputs[4], inputs[6]


def _linear_back(ctx: Any, gradient: Tensor, is_scattered: bool = False) -> Results:
    """Of a fused reduction on `linear`, whose result is whole or else scattered."""
    x, weight, bias, scales = ctx.saved_tensors
    wanted = [*ctx.needs_input_grad[:3], False]
    if torch.is_grad_enabled():
        raise RuntimeError("a fused reduction on linear has no second derivative")
    if is_scattered:
        gradient = _exchange("all_gather", [gradient], ctx.group, x.shape[0])
    weight = unpack(weight) if ctx.takes_panels else weight
    found = torch.ops.plait.linear_backward(
        gradient, x, weight, bias, scales, ctx.layout, 0, wanted
    )
    return tuple(each if want else None for each, want in zip(found, wanted, strict=True))


# A product of an `a` that every rank holds, whose gradient is therefore the sum of theirs.
MATMUL_OF_SHARED = Operator(
    Schema("_matmul_of_shared(Tensor a, Tensor b, Tensor? bias, int group) -> product"),
    kernel=lambda a, b, bias, group: OPERATORS["matmul"].kernel(a, b, bias),
)

MATMUL_OF_SHARED.differentiate_by(Factors.keep, _shared_back)
# What each operator keeps of a call, and how it goes back from its result's gradient.
_FORMULAS: dict[str, tuple[Callable[..., None], Callable[..., Results]]] = {
    "matmul": (Factors.keep, _matmul_back),
    "all_reduce": (_keep_rows, lambda ctx, grad: (_own(grad, ctx.group),)),
    "reduce_scatter": (
        _keep_rows,
        lambda ctx, grad: (_exchange("all_gather", [grad], ctx.group, ctx.rows),),
    ),
    "all_gather": (_keep_rows, lambda ctx, grad: (_exchange("reduce_scatter", [grad], ctx.group),)),
    "matmul_all_reduce": (Factors.keep, _all_reduce_back),
    "matmul_reduce_scatter": (Factors.keep, _reduce_scatter_back),
    "all_gather_matmul": (Factors.keep, _all_gather_back),
    "linear_all_reduce": (_keep_linear, _linear_back),
    "linear_reduce_scatter": (_keep_linear, lambda ctx, grad: _linear_back(ctx, grad, True)),
}
for _name, _formula in _FORMULAS.items():
    for _operator in filter(None, (OPERATORS[_name], OPERATORS[_name].on_panels)):
        _operator.differentiate_by(*_formula)
