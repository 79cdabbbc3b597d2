"""Prepared weights."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from plait import _core
from plait._types import ALL_TYPES, TYPES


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


class PackedWeight(Prepared):
    """A weight of `linear` or `grouped_linear` with its scales, from `prepare_linear`.

    Attributes:
        shape: The weight's, as it was stored.
        nbytes: The memory that it takes.
    """

    def __init__(
        self, frontend: _core.Frontend, weight: Any, scales: Any, layout: tuple[int, ...]
    ) -> None:
        self._packed, *self._arrays = frontend.prepare_linear(weight, scales, layout)
        super().__init__(self._packed)
        self._layout = layout
        self.shape: tuple[int, ...] = self._arrays[0][0]
        self.nbytes: int = self._packed.to_bits()[0].nbytes

    def unpack(self) -> tuple[Any, Any]:
        """The weight and its scales, or None, as they were stored. They are NumPy arrays."""
        weight, scales = (
            each and np.empty(each[0], ALL_TYPES[each[1] - 1].numpy()) for each in self._arrays
        )
        _core.NumpyFrontend().unpack_linear(self._packed, weight, scales)
        return weight, scales

    def __reduce__(self) -> tuple[Any, ...]:
        """As it was stored, since a later release may pack it in another way."""
        return _pack_again, (*self.unpack(), self._layout, self._tensor is not None)

    def _matrix_of(self, array: Any) -> Any:
        raise ValueError("a weight from prepare_linear is only for a linear")


def _pack_again(weight: Any, scales: Any, layout: tuple[int, ...], for_torch: bool) -> Prepared:
    """Pickles name this function."""
    packed = PackedWeight(_core.NumpyFrontend(), weight, scales, layout)
    if for_torch:
        importlib.import_module("plait.torch._operators.prepare").tensor_of(packed)
    return packed


def unpack(panels: Any) -> Any:
    """The matrix [K, N] that an array of panels [N / 32, K, 32] holds."""
    count, depth, width = panels.shape
    return panels.swapaxes(0, 1).reshape(depth, count * width)
