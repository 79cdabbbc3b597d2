"""Matmul on NumPy and DLPack arrays."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait._numpy import FRONTEND, Array, Input, unwrap
from plait._prepared import Prepared

# plait_dtype's numbers.
_CODES = {"float32": 1, "float16": 2, "bfloat16": 3}
_name_of = functools.lru_cache(maxsize=16)(lambda dtype: str(np.dtype(dtype)))


def split_of(split_k: int | None) -> int:
    """As the C interface has it: 0 for automatic."""
    if split_k is None:
        return 0
    if isinstance(split_k, bool) or not hasattr(split_k, "__index__"):
        raise TypeError(f"matmul: split_k is {split_k!r}; expected a whole number or None")
    if split_k < 1:
        raise ValueError(f"matmul: split_k is {split_k}; expected at least 1, or None")
    return min(operator.index(split_k), 2**31)


def code_of(out_dtype: Any) -> int:
    try:
        return 0 if out_dtype is None else _CODES.get(out_dtype) or _CODES[_name_of(out_dtype)]
    except (KeyError, TypeError):
        message = f"out_dtype is {out_dtype!r}; expected a's dtype or float32"
        raise TypeError(message) from None


def matmul(
    a: Input,
    b: Input | Prepared,
    bias: Input | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    split_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """Returns `a @ b + bias`, where a is [..., K], b is [K, N] and bias is [N].

    Sums are held in float32 and rounded once. Pass `w.T` for weights stored as [N, K].

    Args:
        out_dtype: a's type or float32. The default is `out`'s, or else a's.
        split_k: The most shares that K is cut into. It changes no bit of the result.
    """
    return FRONTEND.matmul(a, unwrap(b), bias, code_of(out_dtype), split_of(split_k), out)
