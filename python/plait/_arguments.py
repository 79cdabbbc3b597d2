"""Checks of the arguments that are not arrays."""

import math
import operator
from numbers import Real
from typing import Any

# In the order of plait_activation_function.
FUNCTIONS = ("sigmoid", "silu", "gelu_tanh", "softplus", "exp")


def whole_number(name: str, value: Any, most: float = 2**31 - 1, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if not least <= operator.index(value) <= most:
        expected = f"at least {least}" if most == math.inf else f"{least} to {most}"
        raise ValueError(f"{name} is {value}; expected {expected}")
    return operator.index(value)


def real_number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def split_of(split_k: int | None) -> int:
    """As the C interface has it: 0 for automatic."""
    return 0 if split_k is None else min(whole_number("split_k", split_k, math.inf, 1), 2**31)


def index_of(name: str, value: Any, choices: tuple[str, ...]) -> int:
    """A choice's number, where `choices` are in the order of a C enumeration."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return choices.index(value)


def _pair_of(name: str, pair: Any, expected: str, least: int) -> tuple[int, int]:
    if pair is None:
        return 0, 0
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} is {pair!r}; expected {expected}")
    first = whole_number(f"{name}[0]", pair[0], least=least)
    return first, whole_number(f"{name}[1]", pair[1], least=least)


def layout_of(block: Any, part: Any) -> tuple[int, ...]:
    """The fields of plait_linear_options."""
    sizes = _pair_of("block", block, "(rows, columns)", 1)
    return sizes + _pair_of("part", part, "(first, whole)", 0)


def slices_of(slices: int | None) -> int:
    """As the C interface has it: 0 for one on each rank."""
    return 0 if slices is None else whole_number("slices", slices, least=1)


def total_of(total_rows: int | None) -> int:
    """As the C interface has it: -1 for equal shares."""
    return -1 if total_rows is None else whole_number("total_rows", total_rows, 2**48)
