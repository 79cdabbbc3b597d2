"""The front end for NumPy and DLPack arrays."""

import functools
from typing import Any

import numpy as np

from plait import _core
from plait._arguments import layout_of, whole_number
from plait._frontend import Call, Frontend
from plait._prepared import PackedWeight, Prepared
from plait._types import TYPES

FRONTEND = _core.NumpyFrontend()

_CODES = {each.full_name: each.code for each in TYPES.values()}
_name_of = functools.lru_cache(maxsize=16)(lambda dtype: str(np.dtype(dtype)))


class ArrayFrontend(Frontend):
    def __reduce__(self) -> str:
        return "ARRAYS"

    def _unwrap(self, fn: Any) -> Any:
        return (fn._snapshot or fn._tensor) if isinstance(fn, Prepared) else fn

    def _choose_product(self, name: str, weights: Any) -> tuple[Call, Any]:
        return self.calls[name], self._unwrap(weights) if isinstance(weights, Prepared) else weights

    def _factors(self, a: Any, b: Any, bias: Any, out_dtype: Any, out: Any) -> tuple[Any, ...]:
        return a, b, bias, self._code_of(out_dtype, "a's dtype or float32")

    def _code_of(self, out_dtype: Any, expected: str = "float32, float16 or bfloat16") -> int:
        try:
            return 0 if out_dtype is None else _CODES.get(out_dtype) or _CODES[_name_of(out_dtype)]
        except (KeyError, TypeError):
            raise TypeError(f"out_dtype is {out_dtype!r}; expected {expected}") from None


ARRAYS = ArrayFrontend(lambda schema: schema.bind(FRONTEND))


def prepare(w: Any) -> Prepared:
    """Copies the matrix `w` into the kernels' own layout, to be passed in its place."""
    return Prepared(FRONTEND.prepare(w))


def prepare_linear(
    weight: Any,
    *,
    scales: Any = None,
    block: tuple[int, int] | None = None,
    part: tuple[int, int] | None = None,
) -> PackedWeight:
    """Packs a weight of `linear` or `grouped_linear`, to be passed in its place with no scales.

    It gives the same bits, and is read faster. The arguments are those of `linear`.
    """
    return PackedWeight(FRONTEND, weight, scales, layout_of(block, part))


# So that pickles name the public path.
prepare.__module__ = "plait"


def set_num_threads(n: int) -> None:
    """Sizes Plait's pool. `plait.torch` follows `torch.set_num_threads` instead."""
    _core.set_num_threads(whole_number("n", n, 1024, 1))


def get_num_threads() -> int:
    """The pool's size: as set, or `PLAIT_NUM_THREADS`, or this process's share of the cores."""
    return _core.get_num_threads()
