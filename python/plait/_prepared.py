"""Prepared weights."""

from __future__ import annotations

from typing import Any

from plait import _core


class Prepared:
    """A snapshot of a weight matrix, from `prepare`. It gives the same bits as the matrix did.

    It does not follow later changes to the matrix, and no gradient flows through it.
    """

    def __init__(self, snapshot: _core.Snapshot) -> None:
        self._snapshot = snapshot
        self._tensor: Any = None  # the same memory, once plait.torch has needed it

    def __deepcopy__(self, memo: object) -> Prepared:
        return self  # it never changes
