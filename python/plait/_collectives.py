"""The collectives on NumPy and DLPack arrays. Every rank gets the same bits.

Shares are of the first axis: see `Group.share`. `plan` changes how the work is cut up, and no bit.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from plait._arguments import whole_number
from plait._group import Group, Plan, counted
from plait._matmul import code_of
from plait._numpy import FRONTEND, Array, Input, unwrap
from plait._prepared import Prepared

AUTOMATIC_PLAN = (0, 0, 0)


def place_of(group: Group, plan: Plan | None) -> tuple[int, tuple[int, ...]]:
    """As the bindings take them."""
    if not isinstance(group, Group):
        raise TypeError(f"group is {group!r}; expected a plait.Group")
    if plan is None:
        return group._number, AUTOMATIC_PLAN
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is {plan!r}; expected a plait.Plan")
    knobs = zip(Plan._fields, plan, strict=True)
    return group._number, tuple(whole_number(f"plan.{name}", value) for name, value in knobs)


def total_of(total_rows: int | None) -> int:
    """As the C interface has it: -1 for equal shares."""
    return -1 if total_rows is None else whole_number("total_rows", total_rows, 2**48)


@counted
def all_reduce(
    x: Input, group: Group, *, out: Array | None = None, plan: Plan | None = None
) -> Array:
    """Returns the sum of all ranks' x, made in float32 and rounded once. `out` may be x."""
    return FRONTEND.all_reduce(x, *place_of(group, plan), out)


@counted
def reduce_scatter(
    x: Input, group: Group, *, out: Array | None = None, plan: Plan | None = None
) -> Array:
    """Returns this rank's share of that sum."""
    return FRONTEND.reduce_scatter(x, *place_of(group, plan), out)


@counted
def all_gather(
    x: Input,
    group: Group,
    *,
    total_rows: int | None = None,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Array:
    """Returns all ranks' x, stacked. With `total_rows`, each has its share of that many."""
    return FRONTEND.all_gather(x, *place_of(group, plan), total_of(total_rows), out)


@counted
def matmul_all_reduce(
    a: Input,
    b: Input | Prepared,
    group: Group,
    *,
    bias: Input | None = None,
    out_dtype: DTypeLike | None = None,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Array:
    """Returns the sum of all ranks' `a @ b`, plus once the bias, which all ranks pass."""
    place = place_of(group, plan)
    return FRONTEND.matmul_all_reduce(a, unwrap(b), bias, *place, code_of(out_dtype), out)


@counted
def matmul_reduce_scatter(
    a: Input,
    b: Input | Prepared,
    group: Group,
    *,
    bias: Input | None = None,
    out_dtype: DTypeLike | None = None,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Array:
    """Returns this rank's share of what `matmul_all_reduce` does."""
    place = place_of(group, plan)
    return FRONTEND.matmul_reduce_scatter(a, unwrap(b), bias, *place, code_of(out_dtype), out)


@counted
def all_gather_matmul(
    a: Input,
    b: Input | Prepared,
    group: Group,
    *,
    bias: Input | None = None,
    out_dtype: DTypeLike | None = None,
    out: Array | None = None,
    total_rows: int | None = None,
    return_gathered: bool = False,
    plan: Plan | None = None,
) -> Any:
    """Returns `all_gather(a) @ b + bias`, and with `return_gathered` the gathered a after it."""
    settings = (
        *place_of(group, plan),
        code_of(out_dtype),
        total_of(total_rows),
        bool(return_gathered),
    )
    results = FRONTEND.all_gather_matmul(a, unwrap(b), bias, *settings, out)
    return results if return_gathered else results[0]
