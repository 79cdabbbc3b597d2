"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import operator
from numbers import Real
from typing import Any


def whole_number(name: str, value: Any, most: int = 2**31 - 1, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}; expected {least} to {most}")
    return operator.index(value)


def real_number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def split_of(split_k: int | None) -> int:
    """As the C interface has it: 0 for automatic."""
    if split_k is None:
        return 0
    if isinstance(split_k, bool) or not hasattr(split_k, "__index__"):
        raise TypeError(f"matmul: split_k is {split_k!r}; expected a whole number or None")
    if split_k < 1:
        raise ValueError(f"matmul: split_k is {split_k}; expected at least 1, or None")
    return min(operator.index(split_k), 2**31)


# In the order of plait_activation_function.
FUNCTIONS = ("sigmoid", "silu", "gelu_tanh", "softplus", "exp")


def function_of(function: str) -> int:
    if function not in FUNCTIONS:
        raise ValueError(f"function is {function!r}; expected one of {', '.join(FUNCTIONS)}")
    return FUNCTIONS.index(function)


def _pair_of(name: str, pair: Any, expected: str, least: int) -> tuple[int, int]:
    if pair is None:
        return 0, 0
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} is {pair!r}; expected {expected}")
    return whole_number(f"{name}[0]", pair[0], least=least), whole_number(
        f"{name}[1]", pair[1], least=least
    )


def layout_of(block: Any, part: Any) -> tuple[int, ...]:
    """The fields of plait_linear_options."""
    return _pair_of("block", block, "(rows, columns)", 1) + _pair_of(
        "part", part, "(first, whole)", 0
    )


def slices_of(slices: int | None) -> int:
    """As the C interface has it: 0 for one on each rank."""
    return 0 if slices is None else whole_number("slices", slices, least=1)


def total_of(total_rows: int | None) -> int:
    """As the C interface has it: -1 for equal shares."""
    return -1 if total_rows is None else whole_number("total_rows", total_rows, 2**48)
