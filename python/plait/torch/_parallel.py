"""Linear layers that are split over a group's ranks, as in Megatron-LM.

A column-parallel layer and then a row-parallel one make an MLP with no exchange between the two.
With `sequence_parallel`, each rank holds only its share of the first axis outside that pair.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from plait._collectives import place_of
from plait._group import Group
from plait.torch._collectives import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from plait.torch._matmul import matmul


class _ParallelLinear(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear, group: Group, sequence_parallel: bool, axis: int) -> None:
        super().__init__()
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is of type {type(linear).__name__}; expected an nn.Linear")
        place_of(group, None)
        self.group = group
        self.sequence_parallel = sequence_parallel
        self.in_features, self.out_features = linear.in_features, linear.out_features
        share, every = group.share(linear.weight.shape[axis]), slice(None)
        rows, columns = (share, every) if axis == 0 else (every, share)

        def own(whole: Tensor, *index: slice) -> nn.Parameter:
            part = whole.detach()[index].clone(memory_format=torch.contiguous_format)
            return nn.Parameter(part, whole.requires_grad)

        self.weight = own(linear.weight, rows, columns)
        self.register_parameter("bias", None if linear.bias is None else own(linear.bias, rows))

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Autocast applies as it does to nn.Linear."""
        if not torch.is_autocast_enabled(x.device.type):
            return x, self.weight.T, self.bias
        dtype = torch.get_autocast_dtype(x.device.type)
        return (
            x.to(dtype),
            self.weight.to(dtype).T,
            None if self.bias is None else self.bias.float(),
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"group={self.group}, sequence_parallel={self.sequence_parallel}"
        )


class RowParallelLinear(_ParallelLinear):
    """This rank's share of a layer's input features. It takes that share of x."""

    def __init__(self, linear: nn.Linear, group: Group, *, sequence_parallel: bool = False) -> None:
        super().__init__(linear, group, sequence_parallel, axis=1)

    def forward(self, x: Tensor) -> Tensor:
        x, weights, bias = self._operands(x)
        reduce = matmul_reduce_scatter if self.sequence_parallel else matmul_all_reduce
        return reduce(x, weights, self.group, bias=bias)


class _ProductOfShared(torch.autograd.Function):
    """Every rank holds x, so its gradient is the sum of theirs: one fused call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Tensor, weights: Tensor, group: Group) -> Tensor:
        ctx.save_for_backward(weights)
        ctx.group = group
        return product.clone()  # a view of an input could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (weights,) = ctx.saved_tensors
        return matmul_all_reduce(gradient, weights.T, ctx.group), gradient, None, None


class ColumnParallelLinear(_ParallelLinear):
    """This rank's share of a layer's output features."""

    def __init__(self, linear: nn.Linear, group: Group, *, sequence_parallel: bool = False) -> None:
        super().__init__(linear, group, sequence_parallel, axis=0)

    def forward(self, x: Tensor, total_rows: int | None = None) -> Tensor:
        """`total_rows` is for `sequence_parallel`, where the ranks' shares are uneven."""
        x, weights, bias = self._operands(x)
        result: Tensor
        if self.sequence_parallel:
            result = all_gather_matmul(x, weights, self.group, bias=bias, total_rows=total_rows)
        elif total_rows is not None:
            raise ValueError(f"total_rows is {total_rows}, but the layer is not sequence_parallel")
        else:
            result = matmul(x.detach(), weights, bias)
            if x.requires_grad and torch.is_grad_enabled():
                result = _ProductOfShared.apply(x, result, weights.detach(), self.group)
        return result
