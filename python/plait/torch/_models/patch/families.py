"""What `patch` knows about each of transformers' mHC models."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn


@dataclass(frozen=True)
class Family:
    variant: str
    promotes: bool  # the streams' type follows torch's promotion, and is not cast back


_HY4 = Family("hy4", promotes=False)
_BY_PREFIX = {
    "DeepseekV4": Family("deepseek_v4", promotes=True),
    "Glm5NextText": Family("glm5", promotes=True),
    "HYV4VLText": _HY4,
    "HYV4VL": _HY4,
    "HYV4": _HY4,
}

# Models pickled by 0.1.0 name these.
_attend_deepseek = _attend_glm = _attend_indexed = None


class Origin(NamedTuple):
    family: Family
    kind: str  # the class's name less the family's prefix, such as "DecoderLayer"


def origin_of(module_class: type[nn.Module]) -> Origin | None:
    """Goes by who wrote the forward: a subclass that brings its own is not ours to replace."""
    forward = inspect.unwrap(getattr(module_class, "forward", object))
    if not getattr(forward, "__module__", "").startswith("transformers.models."):
        return None
    owner = forward.__qualname__.removesuffix(".forward")
    for prefix, family in _BY_PREFIX.items():
        if owner.startswith(prefix):
            return Origin(family, owner.removeprefix(prefix))
    return None


def eps_of(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)
