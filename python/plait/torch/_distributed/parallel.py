"""Linear layers that are split over a group's ranks, as in Megatron-LM.

A column-parallel layer and then a row-parallel one make an MLP with no exchange between the two.
With `sequence_parallel`, each rank holds only its share of the first axis outside that pair.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from plait._arguments import whole_number
from plait._group import Group, place_of
from plait.torch._distributed import optimizer_state
from plait.torch._distributed.shard import Extent, Shard
from plait.torch._operators import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from plait.torch._operators.frontend import autocast, counted
from plait.torch._operators.gradients import MATMUL_OF_SHARED

_SLICES = 8


def _share_of(group: Group, features: int, heads: int | None) -> slice:
    if heads is None:
        return group.share(features)
    if features % whole_number("heads", heads, least=1):
        raise ValueError(f"heads is {heads}, which does not divide {features} features")
    own, width = group.share(heads), features // heads
    return slice(own.start * width, own.stop * width)


class _ParallelLinear(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None
    extents: dict[str, Extent]  # of the parameters that differ from rank to rank

    def __init__(
        self, linear: nn.Linear, group: Group, sequence_parallel: bool, heads: int | None, axis: int
    ) -> None:
        super().__init__()
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is of type {type(linear).__name__}; expected an nn.Linear")
        place_of(group, None)
        self.group = group
        self.sequence_parallel = sequence_parallel
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.share = share = _share_of(group, linear.weight.shape[axis], heads)
        every = slice(None)
        rows, columns = (share, every) if axis == 0 else (every, share)

        def own(whole: Tensor, *index: slice) -> nn.Parameter:
            part = whole.detach()[index].clone(memory_format=torch.contiguous_format)
            return nn.Parameter(part, whole.requires_grad)

        self.weight = own(linear.weight, rows, columns)
        self.register_parameter("bias", None if linear.bias is None else own(linear.bias, rows))
        offsets = (share.start, 0) if axis == 0 else (0, share.start)
        self.extents = {
            name: Extent(offsets[: whole.dim()], tuple(whole.shape))
            for name, whole in (("weight", linear.weight), ("bias", linear.bias))
            if group.size > 1 and whole is not None and whole.dim() > axis
        }
        optimizer_state.follow(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        optimizer_state.follow(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, extent in () if keep_vars else self.extents.items():
            if type(destination.get(prefix + name)) is Tensor:
                destination[prefix + name] = Shard.of(destination[prefix + name], extent)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for key in (prefix + "weight", prefix + "bias"):
            if isinstance(state_dict.get(key), Shard):
                state_dict[key] = state_dict[key].plain()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"group={self.group}, sequence_parallel={self.sequence_parallel}"
        )


class RowParallelLinear(_ParallelLinear):
    """This rank's share of a layer's input features. It takes that share of x.

    Args:
        heads: The features are this many heads, and each rank gets whole ones.
        same_bits: On a CPU, give the same bits on 1, 2, 4 and 8 ranks, where 8 divides the features
            and the shares are even.

    Attributes:
        share: This rank's features.
    """

    def __init__(
        self,
        linear: nn.Linear,
        group: Group,
        *,
        sequence_parallel: bool = False,
        heads: int | None = None,
        same_bits: bool = True,
    ) -> None:
        super().__init__(linear, group, sequence_parallel, heads, axis=1)
        is_even = (
            self.in_features % _SLICES == _SLICES % group.size == (heads or 0) % group.size == 0
        )
        self._slices = _SLICES if same_bits and is_even else None

    @counted
    def forward(self, x: Tensor) -> Tensor:
        x, weights, bias = autocast(x, self.weight.T, self.bias)
        reduce = matmul_reduce_scatter if self.sequence_parallel else matmul_all_reduce
        slices = self._slices if weights.is_cpu else None
        return cast(Tensor, reduce(x, weights, self.group, bias=bias, slices=slices))


class ColumnParallelLinear(_ParallelLinear):
    """This rank's share of a layer's output features. `heads` and `share` are as for the rows."""

    def __init__(
        self,
        linear: nn.Linear,
        group: Group,
        *,
        sequence_parallel: bool = False,
        heads: int | None = None,
    ) -> None:
        super().__init__(linear, group, sequence_parallel, heads, axis=0)

    def forward(self, x: Tensor, total_rows: int | None = None) -> Tensor:
        """`total_rows` is for `sequence_parallel`, where the ranks' shares are uneven."""
        if self.sequence_parallel:
            return self._gather_and_multiply(x, total_rows)
        if total_rows is not None:
            raise ValueError(f"total_rows is {total_rows}, but the layer is not sequence_parallel")
        x, weights, bias = autocast(x, self.weight.T, self.bias)
        result: Tensor = MATMUL_OF_SHARED(x, weights, bias, self.group._number)
        return result

    @counted
    def _gather_and_multiply(self, x: Tensor, total_rows: int | None) -> Tensor:
        x, weights, bias = autocast(x, self.weight.T, self.bias)
        result: Tensor = all_gather_matmul(x, weights, self.group, bias=bias, total_rows=total_rows)
        return result
