"""Prepared weights."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from plait import _core
from plait._types import TYPES


class Prepared:
    """A snapshot of a weight matrix, from `prepare`. It gives the same bits as the matrix did.

    It does not follow later changes to the matrix, and no gradient flows through it.
    """

    def __init__(self, snapshot: _core.Snapshot | None) -> None:
        self._snapshot = snapshot  # None for a tensor that no kernel reads
        self._tensor: Any = None  # the same memory, once plait.torch has needed it

    def __deepcopy__(self, memo: object) -> Prepared:
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        """As the matrix, to be prepared again for whichever machine loads it."""
        if self._snapshot is None or self._tensor is not None:
            matrix = unpack(self._tensor).contiguous()
            return importlib.import_module("plait.torch").prepare, (matrix,)
        bits, name = self._snapshot.to_bits()
        matrix = unpack(bits).view(TYPES[name].numpy()).copy()
        return importlib.import_module("plait").prepare, (matrix,)


def is_in_panels(shape: Sequence[Any]) -> bool:
    """The shape [panel, K, column]."""
    return len(shape) == 3 and bool(shape[2] == 32)


def unpack(weights: Any) -> Any:
    """The matrix, of an array that may hold it in panels."""
    if not is_in_panels(weights.shape):
        return weights
    panels, depth, width = weights.shape
    return weights.swapaxes(0, 1).reshape(depth, panels * width)
