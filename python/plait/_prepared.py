"""Prepared weights."""

from __future__ import annotations

import importlib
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

    def __reduce__(self) -> tuple[Any, ...]:
        """As the matrix, to be prepared again for whichever machine loads it."""
        if self._tensor is not None:
            return importlib.import_module("plait.torch").prepare, (self._tensor.contiguous(),)
        bits, dtype = self._snapshot.to_bits()
        return importlib.import_module("plait").prepare, (bits.view(_numpy_dtype(dtype)).copy(),)


def _numpy_dtype(name: str) -> Any:
    if name == "bf16":
        return importlib.import_module("ml_dtypes").bfloat16
    return {"fp32": "float32", "fp16": "float16"}[name]
