"""What the modules of a model that is split over ranks do between them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from plait._group import Group
from plait.torch._operators import (
    all_gather,
    all_reduce,
    linear,
    linear_all_reduce,
    linear_reduce_scatter,
    reduce_scatter,
)


@dataclass
class Ranks:
    """One for the whole model."""

    group: Group
    # Inside a layer that keeps only its own tokens, a sum is needed only for those.
    scatters: bool = False

    def _with_others(self, own: Tensor, tokens: int) -> Tensor:
        """transformers' code expects every token, so the other ranks' are zeros."""
        every = own.new_zeros((tokens, *own.shape[1:]))
        every[self.group.share(tokens)] = own
        return every

    def add_up_product(self, x: Tensor, weight: Tensor, **options: Any) -> Tensor:
        _require_no_gradient(x, weight)
        if not self.scatters:
            return linear_all_reduce(x, weight, self.group, **options)
        rows = x.flatten(0, -2)
        own = linear_reduce_scatter(rows, weight, self.group, **options)
        return self._with_others(own, len(rows)).unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]

    def add_up(self, terms: Tensor, finish: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """`finish` takes the sums of some tokens, and which those are."""
        _require_no_gradient(terms)
        if not self.scatters:
            return finish(all_reduce(terms, self.group, out=terms), slice(None))
        own = finish(reduce_scatter(terms, self.group), self.group.share(len(terms)))
        return self._with_others(own, len(terms))


def _require_no_gradient(*operands: Tensor) -> None:
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        raise RuntimeError("a model that is split over ranks has no gradients; use torch.no_grad()")


@dataclass
class Split:
    """A product's `plait_split`: the features of which this rank has a share.

    A share of the outputs stays with the rank, or is gathered. Shares of inputs are added up.
    """

    ranks: Ranks
    features: Literal["outputs", "gathered", "inputs"]
    part: tuple[int, int] | None = None  # of the inputs, as `linear` takes these two
    block: tuple[int, int] | None = None

    def project(self, x: Tensor, module: Any, scales: Tensor | None) -> Tensor:
        weight, bias, group = module.weight, module.bias, self.ranks.group
        if self.features == "inputs":
            options = {"bias": bias, "scales": scales, "block": self.block, "part": self.part}
            return self.ranks.add_up_product(x, weight, **options)
        if self.features == "outputs":
            return linear(x, weight, bias, scales=scales)
        _require_no_gradient(x, weight)
        if len(weight) == module.out_features:  # it is tied to the embedding, which all ranks hold
            weight = weight[group.share(len(weight))]
        stack: Tensor = all_gather(linear(x, weight, bias, scales=scales)[None], group)
        return stack.movedim(0, -2).reshape(*x.shape[:-1], module.out_features)


class OwnTokens:
    """For one call of a model, in which each rank holds the streams of only some tokens."""

    def __init__(self, ranks: Ranks, shape: torch.Size) -> None:
        self.ranks, self._shape = ranks, shape  # of the batch

    def keep(self, every: Tensor) -> Tensor:
        return every.flatten(0, 1)[None, self.ranks.group.share(math.prod(self._shape))]

    def gather(self, own: Tensor) -> Tensor:
        every: Tensor = all_gather(own[0], self.ranks.group, total_rows=math.prod(self._shape))
        return every.unflatten(0, self._shape)  # type: ignore[no-any-return]

    def call(self, sublayer: Callable[..., Any], module: Any, u: Tensor, *others: Any) -> Any:
        """The sublayer sees every token, but its output is right only for this rank's."""
        every = self.gather(u)
        self.ranks.scatters = True
        try:
            result = sublayer(module, every, *others)
        finally:
            self.ranks.scatters = False
        return (
            (self.keep(result[0]), *result[1:]) if isinstance(result, tuple) else self.keep(result)
        )
