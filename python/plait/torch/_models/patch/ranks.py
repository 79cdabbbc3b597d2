"""What the modules of a model that is split over ranks do between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from plait._group import Group
from plait.torch._operators import all_gather, all_reduce, linear, linear_all_reduce, reduce_scatter

# With fewer tokens for each rank, a second exchange costs more than the bytes that it saves.
_LEAST_OWN_TOKENS = 4


def _require_no_gradient(*operands: Tensor) -> None:
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        raise RuntimeError("a model that is split over ranks has no gradients; use torch.no_grad()")


@dataclass
class Split:
    """A product's `plait_split`: the features of which this rank has a share.

    A share of the outputs stays with the rank, or is gathered. Shares of inputs are added up.
    """

    group: Group
    features: Literal["outputs", "gathered", "inputs"]
    part: tuple[int, int] | None = None  # of the inputs, as `linear` takes these two
    block: tuple[int, int] | None = None

    def project(self, x: Tensor, module: Any, **options: Any) -> Tensor:
        """`options` are `linear`'s."""
        weight, bias, group = module.weight, module.bias, self.group
        if self.features == "outputs":
            return linear(x, weight, bias, **options)
        _require_no_gradient(x, weight)
        if self.features == "inputs":
            options |= {"bias": bias, "block": self.block, "part": self.part}
            return linear_all_reduce(x, weight, group, **options)
        if len(weight) == module.out_features:  # it is tied to the embedding, which all ranks hold
            weight = weight[group.share(len(weight))]
        stack: Tensor = all_gather(linear(x, weight, bias, **options)[None], group)
        return stack.movedim(0, -2).reshape(*x.shape[:-1], module.out_features)

    def add_up(self, terms: Tensor, finish: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Adds all ranks' `terms`. `finish` takes the sums of some tokens, and which those are.

        Its result is smaller than the sums, so each rank finishes only its own share of the tokens.
        """
        _require_no_gradient(terms)
        group, tokens = self.group, len(terms)
        if tokens < _LEAST_OWN_TOKENS * group.size:
            return finish(all_reduce(terms, group, out=terms), slice(None))
        own = finish(reduce_scatter(terms, group), group.share(tokens))
        return all_gather(own, group, total_rows=tokens)
