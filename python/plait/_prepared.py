"""Prepared weights."""

from __future__ import annotations

import importlib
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
        self._is_in_panels = snapshot is not None and snapshot.is_in_panels

    def __deepcopy__(self, memo: object) -> Prepared:
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        """As the matrix, to be prepared again for whichever machine loads it."""
        if self._snapshot is None or self._tensor is not None:
            matrix = self._matrix_of(self._tensor).contiguous()
            return importlib.import_module("plait.torch").prepare, (matrix,)
        bits, name = self._snapshot.to_bits()
        matrix = self._matrix_of(bits).view(TYPES[name].numpy()).copy()
        return importlib.import_module("plait").prepare, (matrix,)

    def _matrix_of(self, array: Any) -> Any:
        """`array` shares the snapshot's memory."""
        return unpack(array) if self._is_in_panels else array


def unpack(panels: Any) -> Any:
    """The matrix [K, N] that an array of panels [N / 32, K, 32] holds."""
    count, depth, width = panels.shape
    return panels.swapaxes(0, 1).reshape(depth, count * width)
