"""The parts of DeepSeek-V4 that transformers runs less exactly, or in more memory, than it should.

DeepSeek computes its router, its compressors and its logits in fp32, whatever the model's type.
With 16-bit scores, several tokens in a hundred would go to other experts in every layer.
"""

from typing import Any

import torch
from torch import Tensor

from plait.torch._models.patch import parts, watchers
from plait.torch._models.patch.same_bits import SameBits, is_ours

_SCORES_AT_ONCE = 1 << 20


class Router(parts.Part):
    """Its own forward runs on a widened input. Our products take the weights as they are."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward = self._plait_original.forward
        if not (is_ours(hidden_states) and all(map(is_ours, self.parameters(recurse=False)))):
            return forward(self, hidden_states, *args, **kwargs)
        with torch.autocast("cpu", enabled=False), SameBits():
            return forward(self, hidden_states.float(), *args, **kwargs)


class Compressor(Router):
    """Its entries join the other keys, so they are returned in the model's type."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        entries, *others = super().forward(hidden_states, *args, **kwargs)
        return entries.to(hidden_states.dtype), *others


class Logits(parts.Linear):
    _plait_returns_fp32 = True


class Indexer(parts.Part):
    """It returns indices, which have no gradient, so autograd need not keep its scores."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled() and watchers.is_watched(self)):
            return self._plait_original.forward(self, *args, **kwargs)


class IndexerScorer(parts.Part):
    """It holds the scores of every head before adding them, so it takes few queries at a time."""

    def forward(self, q: Tensor, compressed_kv: Tensor, hidden_states: Tensor) -> Any:
        forward = self._plait_original.forward
        if torch.compiler.is_compiling() or not (is_ours(q) and self._plait_is_checked()):
            return forward(self, q, compressed_kv, hidden_states)
        batch, queries, heads, _ = q.shape
        step = max(_SCORES_AT_ONCE // max(batch * heads * compressed_kv.shape[1], 1), 1)
        if step >= queries or any(map(watchers.is_watched, self.children())):
            return forward(self, q, compressed_kv, hidden_states)
        pieces = zip(q.split(step, 1), hidden_states.split(step, 1), strict=True)
        return torch.cat([forward(self, some, compressed_kv, x) for some, x in pieces], 1)


def replacement_of(kind: str) -> type[parts.Part] | None:
    """`kind` is the class's name, less "DeepseekV4"."""
    endings = (Router, Compressor, Indexer, IndexerScorer)
    return next((each for each in endings if kind.endswith(each.__name__)), None)
