"""The search for a problem's fastest plan."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from plait import _core
from plait._arguments import index_of, whole_number
from plait._group import Group, counted, place_of
from plait._types import TYPES

_CODES = {name: each.code for each in TYPES.values() for name in (each.name, each.full_name)}
# In the order of plait_search.
_SEARCHES = ("quick", "exhaustive", "list", "saved")

PRODUCT_AXES = ("M", "K", "N")
STATIC_AXES = ("B", "S", "D", "N")
DYNAMIC_AXES = ("Tokens", "Streams", "D")


class Candidate(NamedTuple):
    """One plan that a search has tried.

    Attributes:
        knobs: Their values, by name.
        is_untuned: Whether this is what the heuristics choose.
        dropped: Why it is out of the running, or None.
        seconds: Of one call on the slowest rank: the samples' lower quartile. None if untimed.
        samples: The seconds that were measured, in rising order.
    """

    knobs: dict[str, int]
    is_untuned: bool
    dropped: str | None
    seconds: float | None
    samples: list[float]


class TuningInfo(NamedTuple):
    """The tuning file, as this process sees it.

    Attributes:
        path: `PLAIT_TUNING`, or else in the user's cache folder.
        entries: How many it has for this machine.
        uses: How many calls of this process have found one.
        problem: What is wrong with the file, or None.
    """

    path: str
    entries: int
    uses: int
    problem: str | None


def tuning_info() -> TuningInfo:
    """Says where the tuning file is, and whether calls are using it."""
    path, entries, uses, problem = _core.tuning_info()
    return TuningInfo(path, entries, uses, problem or None)


def axes_of(op: str) -> tuple[str, ...]:
    if op.startswith("static_"):
        return STATIC_AXES
    return DYNAMIC_AXES if op.startswith("mhc_") else PRODUCT_AXES


def gpu_of(device: object) -> int:
    """As the bindings take it: -1 for the CPU."""
    found = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if not found:
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or such as 'cuda:1'")
    return -1 if found[0] == "cpu" else int(found[1] or 0)


def sizes_of(op: str, shape: Sequence[int]) -> list[int]:
    axes = axes_of(op)
    if not isinstance(shape, Sequence | np.ndarray) or len(shape) != len(axes):
        raise ValueError(f"shape is {shape!r}; {op} expects ({', '.join(axes)})")
    sizes = [whole_number(axis, size, least=1) for axis, size in zip(axes, shape, strict=True)]
    return [sizes[0], sizes[3], sizes[1] * sizes[2]] if axes is STATIC_AXES else sizes


def _dtype_of(dtype: Any) -> int:
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    if name not in _CODES:
        raise TypeError(f"dtype is {dtype!r}; expected 'fp32', 'fp16' or 'bf16'")
    return _CODES[name]


def _text_of(knobs: Mapping[str, int]) -> str:
    if not isinstance(knobs, Mapping):
        raise TypeError(f"candidates has {knobs!r}; expected knobs' values by name")
    return " ".join(f"{name}={whole_number(name, value)}" for name, value in knobs.items())


@counted
def tune(
    op: str,
    shape: Sequence[int],
    dtype: Any = "bf16",
    *,
    transpose_a: bool = False,
    transpose_b: bool = True,
    group: Group | None = None,
    device: str = "cpu",
    search: Literal["quick", "exhaustive", "list", "saved"] = "quick",
    candidates: Iterable[Mapping[str, int]] | None = None,
    save: bool = True,
    progress: Callable[[float], object] | None = None,
) -> list[Candidate]:
    """Times plans for one problem, and keeps the fastest in the tuning file for later calls.

    Returns every candidate: the fastest first, and the dropped ones last. It works on arrays of
    its own, with `get_num_threads()` threads. Every rank of `group` calls it at once.

    Args:
        op: The operator's name, such as "matmul_all_reduce". A `linear` or `grouped_linear` on
            quantised weights ends in "_fp8" or "_fp4", and a grouped one's M is each expert's.
        shape: (M, K, N) of a product, (B, S, D, N) of static mHC, or (tokens, streams, D).
        transpose_a: Whether a matmul's a is stored as [K, M].
        transpose_b: Whether its b is stored as [N, K], as a linear layer's weight is.
        search: "quick" stops timing the losers early, and "list" runs nothing. "saved" returns
            only the plan that the tuning file has for this very shape, or an empty list.
        candidates: To try in place of the search's own. The untuned plan always takes part.
        progress: Called now and then with the share that is done.
    """
    if not isinstance(op, str) or not op.isascii():
        raise TypeError(f"op is {op!r}; expected an operator's name")
    found = _core.tune(
        op,
        _dtype_of(dtype),
        gpu_of(device),
        bool(transpose_a),
        bool(transpose_b),
        sizes_of(op.lower(), shape),
        index_of("search", search, _SEARCHES),
        bool(save),
        None if candidates is None else [_text_of(knobs) for knobs in candidates],
        0 if group is None else place_of(group, None)[0],
        progress,
    )
    return [
        Candidate(
            {name: int(value) for name, value in (word.split("=") for word in plan.split())},
            is_untuned,
            dropped or None,
            seconds if samples else None,
            samples,
        )
        for plan, is_untuned, dropped, seconds, samples in found
    ]
