"""What `_operators` needs in order to run on NumPy and DLPack arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from plait import _core
from plait._arguments import total_of, whole_number
from plait._group import Function, counted
from plait._prepared import Prepared
from plait._schema import Schema
from plait._types import TYPES

__all__ = [
    "code_of",
    "constant",
    "counted",
    "define",
    "factors",
    "looks_packed",
    "quick",
    "total_of",
    "unwrap",
]

FRONTEND = _core.NumpyFrontend()

_CODES = {each.full_name: each.code for each in TYPES.values()}
_name_of = functools.lru_cache(maxsize=16)(lambda dtype: str(np.dtype(dtype)))


def define(schema: str, *, on_cuda: bool = True) -> Callable[..., Any]:
    return Schema(schema).bind(FRONTEND)


def quick(operator: Any, *defaults: int) -> Callable[[Function], Function]:
    """Only tensors have enough checks in Python to need a quicker way."""
    return counted


def code_of(out_dtype: Any, expected: str = "float32, float16 or bfloat16") -> int:
    try:
        return 0 if out_dtype is None else _CODES.get(out_dtype) or _CODES[_name_of(out_dtype)]
    except (KeyError, TypeError):
        raise TypeError(f"out_dtype is {out_dtype!r}; expected {expected}") from None


def factors(a: Any, b: Any, bias: Any, out_dtype: Any, out: Any) -> tuple[Any, Any, Any, int]:
    """A product's a, b and bias, and the number of its `out_dtype`."""
    return a, unwrap(b), bias, code_of(out_dtype, "a's dtype or float32")


def looks_packed(b: Any) -> bool:
    """Whether a batch of matrices could be taken for the panels of a prepared one."""
    return False


def constant(array: Any) -> Any:
    """An operand that no gradient reaches."""
    return array


def prepare(w: Any) -> Prepared:
    """Copies the matrix `w` into the kernels' own layout, to be passed in its place."""
    return Prepared(FRONTEND.prepare(w))


# So that pickles name the public path.
prepare.__module__ = "plait"


def unwrap(weights: Any) -> Any:
    return (weights._snapshot or weights._tensor) if isinstance(weights, Prepared) else weights


def set_num_threads(n: int) -> None:
    """Sizes Plait's pool. `plait.torch` follows `torch.set_num_threads` instead."""
    _core.set_num_threads(whole_number("n", n, 1024, 1))


def get_num_threads() -> int:
    """The pool's size: as set, or `PLAIT_NUM_THREADS`, or this process's share of the cores."""
    return _core.get_num_threads()
