"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import operator
from typing import Any


def whole_number(name: str, value: Any, most: int = 2**31 - 1, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}; expected {least} to {most}")
    return operator.index(value)
