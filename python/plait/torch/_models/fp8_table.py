"""An embedding table in FP8, as Qwen4's n-gram table is published. It is too large to widen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Fp8Table(nn.Embedding):
    """Its weight has one scale, `weight_scale`, as transformers names it. Both are frozen."""

    _like: Tensor  # empty, and of the results' type

    def __init__(self, codes: Tensor, scale: float, dtype: torch.dtype) -> None:
        super().__init__(len(codes), codes.shape[1], _weight=codes, _freeze=True)
        self.weight_scale = nn.Parameter(torch.tensor([scale], dtype=torch.float32), False)
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return (super().forward(input).float() * self.weight_scale).to(self._like.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and its kin set the results' type, and cast neither codes nor scale."""
        self._like = fn(self._like)
        return super()._apply(lambda tensor: tensor.to(self._like.device), recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        dtype = state.get(f"{prefix}weight", self.weight).dtype
        if dtype == self.weight.dtype:
            return super()._load_from_state_dict(state, prefix, *others)
        others[-1].append(f"{prefix}weight is {dtype}; a quantised weight cannot be cast")
