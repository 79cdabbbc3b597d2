"""What the operators on NumPy and DLPack arrays share."""

from __future__ import annotations

from typing import Any, Protocol

from numpy.typing import NDArray

from plait import _core
from plait._arguments import whole_number
from plait._prepared import Prepared


class DLPackArray(Protocol):
    def __dlpack_device__(self) -> Any: ...


Array = NDArray[Any]
Input = Array | DLPackArray

FRONTEND = _core.NumpyFrontend()


def prepare(w: Input) -> Prepared:
    """Copies the matrix `w` into the kernels' own layout, to be passed in its place."""
    return Prepared(FRONTEND.prepare(w))


# So that pickles name the public path.
prepare.__module__ = "plait"


def unwrap(weights: Input | Prepared | None) -> object:
    return weights._snapshot if isinstance(weights, Prepared) else weights


def set_num_threads(n: int) -> None:
    """Sizes Plait's pool. `plait.torch` follows `torch.set_num_threads` instead."""
    _core.set_num_threads(whole_number("n", n, 1024, 1))


def get_num_threads() -> int:
    """The pool's size: as set, or `PLAIT_NUM_THREADS`, or the cores that this process may use."""
    return _core.get_num_threads()
