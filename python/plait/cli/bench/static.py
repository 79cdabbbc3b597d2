"""`plait bench static`: the static operators."""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait.cli.array_files import DTYPES
from plait.cli.bench.harness import Harness, Row, format_ratio, relative_error
from plait.cli.options import positive
from plait.cli.output import format_time, print_table, with_progress

# B, S, D, N. The last is beyond the caches.
SHAPES = [
    (4, 128, 256, 4),
    (8, 128, 256, 4),
    (4, 512, 1024, 4),
    (16, 64, 4096, 4),
    (16, 512, 4096, 4),
]


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--shape",
        nargs=4,
        action="append",
        type=positive(int, 1 << 31),
        metavar=("B", "S", "D", "N"),
        help="may be repeated",
    )


def _error(harness: Harness, operator: str, data: Any, h: Any, out: Any) -> float:
    """Of the first position of the first batch item, against float64."""
    n, dim = h.shape[0], data.shape[-1]
    x, weights = harness.values(data[: 1 if operator == "post" else n, 0]), harness.values(h)
    if operator == "pre":
        return relative_error(harness.float64(out[0, 0]), _core.reference_mix(x, weights))
    if operator == "post":
        expected = _core.reference_post(x, [0.0] * (n * dim), weights, [])
    else:
        expected = _core.reference_post([0.0] * dim, x, [0.0] * n, weights)
    return relative_error(harness.float64(out[:n, 0]), expected)


def _measure(harness: Harness, shape: Sequence[int], dtype: str) -> list[Row]:
    batch, length, dim, n = shape
    x = harness.normal((batch * n, length, dim), dtype)
    rows = []
    for operator in ("pre", "post", "res"):
        data = x[:batch] if operator == "post" else x
        h = harness.normal((n, n) if operator == "res" else (n,))
        function = getattr(harness.plait, f"static_{operator}")
        out = function(data, h)
        harness.refresh_limits(x.nbytes)
        times = harness.time(_contenders(harness, operator, function, data, h, out))
        ours, with_out = times.pop("plait"), times.pop("out=")
        flops = batch * length * dim * n * {"pre": 2, "post": 1, "res": 2 * n}[operator]
        rows.append(
            {
                "operator": operator,
                "dtype": dtype,
                "shape": list(shape),
                "seconds": ours,
                "seconds_with_out": with_out,
                "flops": flops,
                "bytes": data.nbytes + out.nbytes,
                "floor_seconds": harness.floor(data.nbytes, out.nbytes, flops),
                "limits": harness.limits,
                "torch_seconds": times,
                "error": _error(harness, operator, data, h, out),
            }
        )
    return rows


def _contenders(
    harness: Harness, operator: str, function: Any, data: Any, h: Any, out: Any
) -> dict[str, Callable[[], object]]:
    ours = {"plait": lambda: function(data, h), "out=": lambda: function(data, h, out=out)}
    if harness.torch is None:
        return ours
    return {**ours, **_torch_forms(harness.torch, operator, data, h)}


def _torch_forms(torch: Any, operator: str, data: Any, h: Any) -> dict[str, Callable[[], object]]:
    """The ways to write it. h takes the data's type, which is quickest for torch."""
    n, h = h.shape[0], h.to(data.dtype)
    if operator == "post":
        y = data.flatten(1)
        return {
            "einsum": lambda: torch.einsum("bd,n->bnd", y, h),
            "broadcast": lambda: y.unsqueeze(1) * h.unsqueeze(1),
        }
    x = data.view(data.shape[0] // n, n, -1)
    if operator == "pre":
        return {
            "einsum": lambda: torch.einsum("bnd,n->bd", x, h),
            "broadcast": lambda: (x * h.unsqueeze(1)).sum(1),
            "matmul": lambda: h.unsqueeze(0) @ x,
        }
    return {"einsum": lambda: torch.einsum("brd,rt->btd", x, h), "matmul": lambda: h.T @ x}


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    shapes = options.shape or SHAPES
    for shape in shapes:
        harness.require_memory(
            f"the shape {list(shape)}", 20 * math.prod(shape) + 40 * shape[3] ** 2
        )
    cases = list(itertools.product(options.dtype or DTYPES, shapes))
    return [
        row
        for dtype, shape in with_progress(cases, "static mHC")
        for row in _measure(harness, shape, dtype)
    ]


def show(rows: list[Row]) -> None:
    def line(row: Row) -> tuple[str, ...]:
        theirs = row["torch_seconds"]
        best = min(theirs, key=theirs.get, default=None)
        return (
            row["operator"],
            row["dtype"],
            " ".join(map(str, row["shape"])),
            format_time(row["seconds"]),
            format_time(row["seconds_with_out"]),
            f"{row['bytes'] / row['seconds_with_out'] / 1e9:.1f}",
            f"{row['floor_seconds'] / row['seconds_with_out']:.0%}",
            format_ratio(theirs.get("einsum"), row["seconds"]),
            f"{best or ''} {format_ratio(theirs.get(best), row['seconds'])}",
            f"{row['error']:.0e}",
        )

    print("\nStatic mHC\n")
    headers = ["", "type", "B S D N", "time", "with out=", "GB/s", "of limit"]
    print_table([*headers, "over einsum", "over torch's best", "error"], map(line, rows), labels=3)
    print(
        "\nGB/s and the share of the limit are with out=. The limit is copy bandwidth, or read"
        " or write\nbandwidth where that binds first. Data in cache can pass 100%."
    )
